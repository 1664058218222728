"""What vLLM's scheduler asks of its `KVCacheManager`, answered by kvstate's.

vLLM caches a block when it allocates it. Here a block is committed once its step has come back,
and until then is only scheduled, so a step that is called off leaves nothing to hit.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.distributed.kv_events import KVEventBatch
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import RequestStatus

from kvstate import InvalidArgument, KVCacheManager, OutOfBlocks, RouterFeed
from kvstate.adapters.vllm import releases
from kvstate.adapters.vllm.blocks import NULL_BLOCK, Blocks, Tables
from kvstate.adapters.vllm.copies import Copies
from kvstate.adapters.vllm.growth import Growth
from kvstate.adapters.vllm.options import QuotaOptions
from kvstate.adapters.vllm.quotas import Limits
from kvstate.adapters.vllm.requests import name_of
from kvstate.adapters.vllm.running import Running, commit_written
from kvstate.adapters.vllm.views import Pool, hollow_out
from kvstate.adapters.vllm.waiting import Waiting

_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
_LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS


class Manager:
    def __init__(
        self,
        scheduler: Any,
        cache: KVCacheManager,
        *,
        feeds: bool,
        quotas: Iterable[QuotaOptions] = (),
    ) -> None:
        stock, config = scheduler.kv_cache_manager, cache.config
        self.cache = cache
        self.enable_caching: bool = stock.enable_caching
        self.empty_kv_cache_blocks = Blocks(tuple([] for _ in config.groups))
        self.prefix_cache_stats = PrefixCacheStats() if releases.collects_stats(scheduler) else None
        self.watermark_blocks: int = stock.watermark_blocks
        self._size = config.tokens_per_block
        self._max_length: int = scheduler.max_model_len
        self._takes_media: bool = scheduler.vllm_config.model_config.supports_multimodal_inputs
        self._zeroes: bool = scheduler.needs_kv_cache_zeroing
        self.waiting = Waiting(cache, is_caching=self.enable_caching)
        self.limits = Limits(cache, quotas, self._max_length)
        self._running: dict[str, Running] = {}
        self._writing: dict[Running, None] = {}  # those that will soon have blocks to commit
        self._growth = Growth(cache)
        self._num_parting = 0  # ended, but holding blocks until a step comes back
        self._copies = Copies(cache)
        self._to_zero: list[int] = []
        self._feed = RouterFeed(cache) if feeds else None
        self._decoder = msgspec.msgpack.Decoder(KVEventBatch)

        self.kv_cache_config = stock.kv_cache_config
        self.block_pool = Pool(stock.block_pool, cache, self._running, self._free_parting)
        managers = stock.coordinator.single_type_managers
        for group, manager in enumerate(managers):
            hollow_out(manager, group, self.block_pool, self._running)
        self._windows = [
            (group.window, manager.max_admission_blocks_per_request)
            for group, manager in zip(config.layout.groups, managers)
        ]
        self.coordinator = SimpleNamespace(
            single_type_managers=managers, get_num_blocks_to_allocate=self._num_blocks_to_allocate
        )

    # Looking up

    def get_computed_blocks(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        self._growth.settle()
        for running in self._writing:
            if running.scheduled < running.prefill_end:
                running.schedule_for(request._all_token_ids)
        prompt = self.waiting.prompt(request, max_cache_hit_length)
        return self.empty_kv_cache_blocks, prompt.found.num_tokens, 0

    def get_computed_blocks_for_connector(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int, bool]:
        return *self.get_computed_blocks(request, max_cache_hit_length), False

    def get_num_cached_tokens(self, request: Any) -> int:
        if (running := self._running.get(request.request_id)) is not None:
            return running.num_cached_blocks * self._size
        try:
            return self.waiting.prompt(request).found.num_tokens
        except InvalidArgument:  # it is refused, and leaves the queue after this step
            return 0

    def extend_cached_prefix(self, request: Any, num_tokens: int) -> int:
        return max(num_tokens, self.get_num_cached_tokens(request))

    # Allocating

    def new_step_starts(self) -> None:
        pass

    def allocate_slots(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Blocks | None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: tuple[int, ...] = (),
    ) -> Blocks | None:
        running = self._running.get(request.request_id)
        end = request.num_computed_tokens + num_new_tokens
        if running is not None and end + num_lookahead_tokens <= running.quiet_room:
            return self.empty_kv_cache_blocks

        end += num_new_computed_tokens + num_external_computed_tokens
        start, size = end - num_new_tokens, self._size
        room = -(-min(end + num_lookahead_tokens, self._max_length) // size) * size
        headroom = reserved_blocks
        if full_sequence_must_fit:
            held = room if running is None else max(room, running.room)
            headroom = max(headroom, self._num_blocks_between(start, held, request.num_tokens))
        if has_scheduled_reqs and request.status in _QUEUED:
            headroom += self.watermark_blocks

        if running is None:
            running = self._admit(request, num_new_computed_tokens, start, room, headroom)
            if running is None:
                return None
            blocks = self.empty_kv_cache_blocks  # vLLM asks for the whole table next
            if self._zeroes:
                for group, table in enumerate(running.tables()):
                    filled = start if group in skip_zeroing_group_ids else num_new_computed_tokens
                    self._zero(table[-(-filled // size) :])
        elif (grown := self._grow(running, room, headroom)) is not None:
            blocks = grown
        else:
            return None

        if not delay_cache_blocks:
            self._writing[running] = None
        if not running.loading:  # a failed load would send it back, and spoil what follows it
            num_tokens = request.num_tokens
            running.quiet_room = running.room if end >= num_tokens else 0
            if start < num_tokens - 1:
                running.prefill_end = min(end, num_tokens)
        return blocks

    def _admit(
        self, request: Any, hit: int, start: int, room: int, headroom: int
    ) -> Running | None:
        """`start` is past the hit when a connector loads the tokens between them."""
        cache = self.cache
        self._growth.settle()
        prompt = self.waiting.prompt(request)
        if prompt.found.num_tokens != hit:
            prompt = self.waiting.prompt(request, hit)
        named = min(room, prompt.num_tokens)
        # The last token is computed in any case, and a drafter's row needs the next ones named.
        loaded = min(start, prompt.num_tokens - 1, named - cache.config.kv_lookahead)
        loaded = loaded if loaded > hit else 0
        shape: dict[str, Any] = {
            "chunk_tokens": named - hit,
            "unnamed_tokens": room - named,
            "loaded_tokens": loaded,
            "headroom": headroom,
            "exact_chunk": True,
        }
        if prompt.was_refused and not cache.can_admit(prompt.found, **shape):
            return None
        # A streaming session's later input may bring media, or replace the token that a
        # drafter's last row was computed from. The cache would know of neither.
        is_uncertain = request.resumable and (self._takes_media or cache.config.kv_lookahead > 0)
        is_stored = self.enable_caching and not is_uncertain
        try:
            sequence = cache.admit(
                prompt.found,
                retention=prompt.retention,
                store=is_stored,
                counted=not (request.num_preemptions or prompt.was_counted),
                request_id=name_of(request),
                **shape,
            )
        except OutOfBlocks:
            prompt.was_refused = True
            return None
        running = Running(cache, sequence, request, is_stored=is_stored)
        if not self._copies.accept(running, prompt):
            prompt.was_counted = True
            return None
        running.loading, running.first_commit = start if start > hit else 0, loaded
        self._running[request.request_id] = running
        self.limits.begin(request)
        self.waiting.forget(request)
        return running

    def _grow(self, running: Running, room: int, headroom: int) -> Blocks | None:
        cache, missing = self.cache, max(room - running.room, 0)
        is_plain = missing == self._size and not (headroom or self._zeroes)
        if is_plain and (promised := self._growth.promise(running)) is not None:
            return promised
        self._growth.settle()
        needed = missing // self._size * running.num_groups + headroom
        if needed > cache.num_available_blocks:
            running.commit(running.settled(running.written()))  # a window may let go of a block
            if needed > cache.num_available_blocks:
                return None
        if not missing:
            return self.empty_kv_cache_blocks
        tables = running.grow(room)
        if self._zeroes:
            for table in tables:
                self._zero(table)
        return Blocks(tables)

    def _num_blocks_between(self, start: int, room: int, length: int) -> int:
        """The blocks that a request at `start` needs, beyond its `room`, to reach `length`."""
        size, total = self._size, 0
        last = -(-min(length, self._max_length) // size)
        for window, most in self._windows:
            end = last if window is None else min(last, max(start - window + 1, 0) // size + most)
            total += max(end - room // size, 0)
        return total

    def _num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, total_computed_tokens: int, **_: object
    ) -> int:
        room = running.room if (running := self._running.get(request_id)) else 0
        return self._num_blocks_between(total_computed_tokens, room, num_tokens)

    # What each step takes away

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        self._growth.settle()
        return self._copies.take(), []

    def _zero(self, blocks: Iterable[int]) -> None:
        self._to_zero += [block for block in blocks if block != NULL_BLOCK]

    def record_blocks_for_zeroing(self, request_id: str, start_token: int) -> None:
        for table in self.get_block_ids(request_id):
            self._zero(table[start_token // self._size :])

    def take_new_block_ids(self) -> list[int]:
        blocks, self._to_zero = self._to_zero, []
        return blocks

    def take_boundary_state_offloads(self) -> dict[str, Any]:
        return {}  # only recurrent layers have any

    def finalize_partial_tail_offloads(self, request: Any) -> list[Any]:
        return []

    # After a step

    def take_events(self) -> list[Any]:
        """vLLM calls this once it has taken in a step's output, which is the time to commit."""
        commit_written(self.cache, self._writing)
        self._writing = dict.fromkeys(filter(Running.expects_blocks, self._writing))
        batch = self._feed and self._feed.drain()
        return list(self._decoder.decode(batch).events) if batch else []

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        """Decoded tokens wait for `take_events`. This call matters when a load has ended."""
        if request.status is _LOADING and (running := self._running.get(request.request_id)):
            running.loading = 0
            running.commit(running.settled(min(num_computed_tokens, request.num_tokens - 1)))

    def remove_skipped_blocks(self, request_id: str, **_: object) -> None:
        if (running := self._running.get(request_id)) is not None:
            running.commit(running.settled(running.written()))

    def evict_blocks(self, block_ids: set[int]) -> None:
        """A load has failed. Loads are not cached until they succeed, so this is a last resort."""
        for running in self._running.values():
            cached = running.num_cached_blocks
            if any(not block_ids.isdisjoint(table[:cached]) for table in running.tables()):
                self.cache.clear()
                return

    # Ending

    def free(self, request: Any) -> None:
        self._free_parting(self.pop_blocks_for_free(request))

    def pop_blocks_for_free(self, request: Any) -> list[tuple[Running, int]]:
        """vLLM hands the result to `block_pool.free_blocks` when no step uses the blocks."""
        self._growth.settle()
        self.waiting.forget(request)
        self.limits.end(request)
        running = self._running.pop(request.request_id, None)
        if running is None:
            return []
        self._writing.pop(running, None)
        self._num_parting += 1
        return [(running, running.settled(running.dispatched()))]

    def _free_parting(self, parting: Iterable[tuple[Running, int]]) -> None:
        for running, end in parting:
            self._num_parting -= 1
            running.release(end)

    def reset_prefix_cache(self) -> bool:
        if self._running or self._num_parting:  # kvstate could, but vLLM's callers expect a no
            return False
        self.cache.clear()
        if self.prefix_cache_stats is not None:
            self.prefix_cache_stats.reset = True
        return True

    # Questions and statistics

    def get_block_ids(self, request_id: str) -> Tables:
        return self.get_blocks(request_id).tables

    def get_blocks(self, request_id: str) -> Blocks:
        self._growth.settle()
        running = self._running.get(request_id)
        return running.blocks() if running else Blocks(tuple([] for _ in self._windows))

    def get_block_ids_for_computed_tokens(
        self, request_id: str, num_computed_tokens: int
    ) -> Tables:
        count = -(-num_computed_tokens // self._size)
        return tuple(table[:count] for table in self.get_block_ids(request_id))

    def estimate_cached_tokens(self, request: Any) -> int:
        running = self._running.get(request.request_id)
        if running is None or not running.is_stored:
            return 0
        return max(running.settled(running.written()) // self._size * self._size, 0)

    @property
    def usage(self) -> float:
        return self.block_pool.get_usage()

    def record_prefix_cache_stats(self, request: Any, num_hits: int) -> None:
        if self.prefix_cache_stats is not None and self.waiting.limit(request) != 0:
            self.prefix_cache_stats.record(
                request.num_tokens, num_hits, preempted=request.num_preemptions > 0
            )

    def make_prefix_cache_stats(self) -> Any:
        stats = self.prefix_cache_stats
        if stats is not None:
            self.prefix_cache_stats = PrefixCacheStats()
        return stats
