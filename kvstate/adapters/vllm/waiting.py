"""The lookups of waiting requests. vLLM asks about the head of its queue at every step."""

from dataclasses import dataclass
from typing import Any

from kvstate import Expectation, KVCacheManager, Lookup, Media, Retention, ReuseScope
from kvstate.adapters.vllm import releases
from kvstate.adapters.vllm.requests import Scopes, media_of, retention_of
from kvstate.model.terms import MAX_COUNT


@dataclass(slots=True)
class Prompt:
    request: Any
    num_tokens: int
    limit: int | None
    scope: ReuseScope | None
    media: tuple[Media, ...]
    retention: Retention | None
    found: Lookup
    was_refused: bool = False
    was_counted: bool = False  # by an admission that had to be put off


class Waiting:
    def __init__(self, cache: KVCacheManager, *, is_caching: bool) -> None:
        self._cache, self._is_caching = cache, is_caching
        self._scopes = Scopes()
        self._prompts: dict[str, Prompt] = {}
        self._hints: dict[str, Expectation] = {}

    def announce(self, request: Any, priority: int) -> None:
        """It has joined vLLM's queue, where a preempted request goes before its equals."""
        found = self.prompt(request).found
        if self.limit(request) != 0 and request.num_tokens and not request.resumable:
            rank = max(-MAX_COUNT, min(2 * priority - bool(request.num_preemptions), MAX_COUNT))
            self._hints[request.request_id] = self._cache.expect(found, rank=rank)

    def limit(self, request: Any) -> int | None:
        return releases.hit_limit(request) if self._is_caching else 0

    def prompt(self, request: Any, bound: int | None = None) -> Prompt:
        """Raises `InvalidArgument` if the request could never be admitted."""
        limit = self.limit(request)
        if bound is not None:
            limit = bound if limit is None else min(limit, bound)
        prompt = self._prompts.get(request.request_id)
        if (
            prompt is None
            or (prompt.request, prompt.num_tokens, prompt.limit)
            != (request, request.num_tokens, limit)
            or request.resumable  # a streaming session's last token can be replaced
        ):
            prompt = self._prompts[request.request_id] = self._look_up(request, limit)
        return prompt

    def forget(self, request: Any) -> None:
        self._prompts.pop(request.request_id, None)
        if (hint := self._hints.pop(request.request_id, None)) is not None:
            hint.cancel()

    def _look_up(self, request: Any, limit: int | None) -> Prompt:
        scope = self._scopes.of(request)
        media = media_of(request, self._cache.config.tokens_per_block)
        found = self._cache.lookup(request._all_token_ids, scope, media=media, max_reuse=limit)
        retention = retention_of(request)
        return Prompt(request, request.num_tokens, limit, scope, media, retention, found)
