"""The block copies of partial hits, which the worker runs all at once, before a step."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

from kvstate import KVCacheManager
from kvstate.adapters.vllm.running import Running
from kvstate.adapters.vllm.waiting import Prompt
from kvstate.model import Copied, Event


class Copies:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._latest: dict[int, int] = {}  # the last admission's sources, by target
        self._accepted: list[Any] = []
        self._sources: set[int] = set()
        if cache.config.partial_reuse:
            cache.subscribe(self._note)

    def accept(self, running: Running, prompt: Prompt) -> bool:
        """Take on a new request's copies, or release it so that it waits for the next step.

        No copy may overwrite another's source, as it would if that were evicted within the step.
        """
        own, self._latest = self._latest, {}
        self._sources.update(own.values())
        if self._sources.isdisjoint(own):
            self._accepted += [KVCacheBlockCopy(source, target) for target, source in own.items()]
            return True
        taken = {block for table in running.tables() for block in table}
        self._cache.release(running.sequence)
        if not taken.isdisjoint(own.values()):  # a copy that was never made took its source's place
            prefix = running.request._all_token_ids[: running.committed + running.lookahead]
            media = [item for item in prompt.media if item.end <= len(prefix)]
            self._cache.release_subtree(prefix, prompt.scope, media=media)
        return False

    def take(self) -> list[Any]:
        copies, self._accepted = self._accepted, []
        self._sources.clear()
        return copies

    def _note(self, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) is Copied:
                self._latest[event.target] = event.source
