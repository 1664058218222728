"""What a pool without a limit would reuse."""

from kvstate.config import CacheConfig
from kvstate.simulate.request import Request


class Ceiling:
    """Remembers pieces instead of tokens, so that it needs about 100 bytes for each."""

    def __init__(self, config: CacheConfig) -> None:
        self._unit = 1 if config.partial_reuse else config.tokens_per_block
        self._longest: dict[int, int] = {}  # by the hash of a piece and all before it
        self._prompt_tokens = 0
        self._reused_tokens = 0

    @property
    def hit_rate(self) -> float:
        return self._reused_tokens / max(1, self._prompt_tokens)

    def submit(self, request: Request) -> None:
        longest, prefix, known = self._longest, 0, 0
        for key, length in zip(request.keys, request.lengths, strict=True):
            prefix = hash((prefix, key))
            seen = longest.get(prefix, 0)
            known += min(seen, length)
            if seen < length:
                longest[prefix] = length
        total = request.input_length
        self._prompt_tokens += total
        self._reused_tokens += min(known, total - 1) // self._unit * self._unit
