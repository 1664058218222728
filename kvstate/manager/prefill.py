"""Having the engine compute a known prompt, through the manager's ordinary calls."""

from collections.abc import Callable
from inspect import isawaitable, isgenerator
from typing import Any

from kvstate.errors import InvalidArgument
from kvstate.manager.handles import SequenceHandle
from kvstate.model import unpack_tokens
from kvstate.planning.prompt import Prompt


def compute(
    cache: Any,  # the manager, which imports this module
    prompt: Prompt,
    prefill: Callable[[SequenceHandle], object],
    name: str | None,
    chunk: int | None,
) -> None:
    """Releasing evicts nothing, so all of the prompt is cached afterwards."""
    tokens, layout = unpack_tokens(prompt.tokens), cache.layout
    if layout.recurrent is not None and not layout.partial_reuse:  # its last state must be cached
        del tokens[len(tokens) - len(tokens) % layout.tokens_per_block :]
    sequence = cache.admit(tokens, prompt.scope, request_id=name, chunk_tokens=chunk, counted=False)
    try:
        while True:
            result = prefill(sequence)
            if isawaitable(result) or isgenerator(result):
                getattr(result, "close", lambda: None)()
                raise InvalidArgument("prefill must have written the KV when it returns")
            cache.commit(sequence)
            if chunk is None or (done := sequence.num_tokens) >= len(tokens):
                return
            cache.extend(sequence, tokens[done : done + chunk])
    finally:
        if not sequence.is_released:
            cache.release(sequence)
