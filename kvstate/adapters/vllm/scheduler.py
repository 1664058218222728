"""vLLM's two schedulers, with their cache manager replaced."""

import time
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from kvstate import CacheConfig, InvalidArgument
from kvstate.adapters.vllm import events, releases, support
from kvstate.adapters.vllm.manager import Manager
from kvstate.adapters.vllm.options import PluginOptions, open_cache, options_of

logger = init_logger("vllm.kvstate")  # vLLM shows only the loggers under its own name


class Sync(Scheduler):
    kv_cache_manager: Any

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        options = options_of(vllm_config.additional_config)
        support.check_config(vllm_config)
        asked = vllm_config.kv_events_config
        publishes = events.can_publish(asked)
        if publishes:  # vLLM's publisher must not take the ports
            vllm_config.kv_events_config = replace(asked, publisher="null")
        try:
            super().__init__(vllm_config, *args, **kwargs)
        finally:
            self.kv_events_config = vllm_config.kv_events_config = asked
        try:
            self._take_over(options, publishes=publishes)
        except BaseException:
            self.shutdown()
            raise

    def _take_over(self, options: PluginOptions, *, publishes: bool) -> None:
        support.check_connector(self)
        rank = self.parallel_config.data_parallel_index
        cache, path = open_cache(self._cache_config(options), options.log, rank)
        feeds = self.enable_kv_cache_events and not publishes
        try:
            self.kv_cache_manager = Manager(self, cache, feeds=feeds, quotas=options.quotas)
        except BaseException:
            cache.close()
            raise
        if publishes:
            self.kv_event_publisher = events.Publisher(
                cache, self.kv_events_config, options.router, rank
            )
        if self.connector is None:
            # The engine reads this next, to decide whether to hash every prompt.
            self.cache_config.enable_prefix_caching = False
        else:
            self.connector.bind_kv_cache_manager(self.kv_cache_manager)
        logger.info(
            "kvstate manages the KV cache: policy %s, verify %s, log %s",
            *(options.policy, options.verify, path),
        )

    def _cache_config(self, options: PluginOptions) -> CacheConfig:
        # A partial hit is a block copy. Within a step, a load or a zeroing could overtake it.
        can_copy = self.connector is None and not self.needs_kv_cache_zeroing
        if options.partial_reuse and not can_copy:
            feature = "partial_reuse with a KV connector or a cache of mixed precision"
            support.refuse(feature, "leave that option out")
        fields: dict[str, Any] = {"policy": options.policy, "verify": options.verify}
        return CacheConfig(
            num_blocks=self.kv_cache_config.num_blocks,
            tokens_per_block=self.block_size,
            groups=support.groups_of(self),
            partial_reuse=can_copy and options.partial_reuse is not False,
            stable_tables=True,
            shared_blocks=True,
            sparse_windows=True,
            reserved_blocks=1,
            whole_media=self.vllm_config.model_config.is_mm_prefix_lm,
            kv_lookahead=releases.kv_lookahead(self.vllm_config),
            max_tokens=(1 << 31) - 1,  # vLLM limits a request's length
            **fields,
        )

    def add_request(self, request: Any) -> None:
        try:
            self.kv_cache_manager.limits.fit(request)
            self._announce(request)
        except InvalidArgument as error:
            # The way that vLLM fails one request, and not the engine, over a bad grammar.
            refusal = RequestError(code="validation_error", message=f"kvstate: {error}")
            self.grammar_compile_error_reqs[request.request_id] = refusal
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        is_refused = request.request_id in self.grammar_compile_error_reqs
        is_ready = not is_refused and super()._handle_blocked_waiting_request(request)
        return bool(is_ready and self.kv_cache_manager.limits.allow(request))

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._announce(request)

    def _announce(self, request: Any) -> None:
        by_priority = self.scheduler_config.policy == "priority"
        self.kv_cache_manager.waiting.announce(request, request.priority if by_priority else 0)

    def _update_requests_with_invalid_blocks(
        self, requests: Any, block_ids: Any, num_scheduled_tokens: Any, evict_blocks: bool = True
    ) -> Any:
        """After a failed load vLLM resumes at the first bad block. Start over where it cannot.

        A window has no blocks before that one, and a later step has already read it.
        """
        result = super()._update_requests_with_invalid_blocks(
            requests, block_ids, num_scheduled_tokens, evict_blocks
        )
        has_window = any(group.window for group in self.kv_cache_manager.cache.config.groups)
        for name in sorted(result[0]) if self.recompute_kv_load_failures else ():
            request = self.requests[name]
            if has_window or request.num_in_flight_tokens > num_scheduled_tokens.get(name, 0):
                request.num_computed_tokens = 0
                if request.status == RequestStatus.RUNNING:
                    self.running.remove(request)
                    self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        return result

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            if isinstance(self.kv_cache_manager, Manager):
                self.kv_cache_manager.cache.close()


class Async(Sync, AsyncScheduler):
    pass
