"""A Hypothesis machine that drives vLLM's real scheduler on kvstate, with a stand-in worker."""

import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.vllm.scheduling import layers, make_config, make_scheduler
from tests.vllm.standin import VOCABULARY, Engine, Offer, Text, connect

MAX_LENGTH = 48
ADAPTERS = [
    None,
    LoRARequest("one", 1, "/adapters/first"),
    LoRARequest("one", 2, "/adapters/second"),  # the same name, pointed at other weights
]

tokens = st.lists(st.integers(0, VOCABULARY - 1), max_size=24)


def rarely(strategy):
    return st.integers(0, 3).flatmap(lambda roll: strategy if roll == 3 else st.none())


class Traffic(RuleBasedStateMachine):
    def __init__(self, seen, drafter, has_connector):
        super().__init__()
        self.seen, self.drafter, self.has_connector = seen, drafter, has_connector
        self.engine, self.names, self.texts, self.images = None, [], {}, {}

    @initialize(
        size=st.sampled_from([2, 4]),
        windows=st.sampled_from([(None,), (None,), (5,), (None, 4), (7, None, 7)]),
        spare_blocks=st.sampled_from([0, 3, 40]),
        is_async=st.booleans(),
        order=st.sampled_from(["fcfs", "priority"]),
        budget=st.sampled_from([7, 16, 64]),
        chunk=st.sampled_from([0, 5]),
        whole_prompt_must_fit=st.booleans(),
        watermark=st.sampled_from([0.0, 0.1]),
        policy=st.sampled_from(["lru", "adaptive"]),
        on_failure=st.sampled_from(["recompute", "fail"]),
        mixed_precision=rarely(st.just(True)),
        seed=st.integers(0, 9),
    )
    def start(self, size, windows, spare_blocks, is_async, budget, policy, seed, **more):
        config = make_config(
            drafter=self.drafter,
            max_model_len=MAX_LENGTH,
            async_scheduling=is_async,
            policy=more["order"],
            max_num_batched_tokens=budget,
            long_prefill_token_threshold=more["chunk"],
            scheduler_reserve_full_isl=more["whole_prompt_must_fit"],
            watermark=more["watermark"],
        )
        if self.has_connector:
            connect(config, on_failure=more["on_failure"])
        groups = [layers(size, window) for window in windows]
        if more["mixed_precision"]:  # vLLM then zeroes each new block
            groups[0] = layers(size, windows[0], dtype=torch.float32)
        # The least that vLLM starts with: one request of the greatest length, and the null block.
        in_flight = config.max_in_flight_tokens
        num_blocks = 1 + sum(
            MAX_LENGTH // size if w is None else -(-min(w - 1 + in_flight, MAX_LENGTH) // size) + 1
            for w in windows
        )
        if self.has_connector:  # vLLM keeps room for drafts beside a load
            num_blocks += 3 * len(windows)
        self.scheduler = make_scheduler(
            config,
            {"policy": policy},
            num_blocks=num_blocks + spare_blocks,
            block_size=size,
            groups=groups,
        )
        self.cache = self.scheduler.kv_cache_manager.cache
        self.engine = Engine(self.scheduler, windows, eagle=self.drafter == "eagle", seed=seed)
        self.may_fail_at_once = len(windows) == 1  # or vLLM stops

    @rule(
        data=st.data(),
        fresh=tokens,
        max_tokens=st.integers(1, 14),
        priority=st.integers(0, 2),
        salt=rarely(st.just("tenant")),
        adapter=rarely(st.sampled_from(ADAPTERS)),
        image=rarely(st.tuples(st.integers(0, 6), st.sampled_from(["cat", "dog"]))),
        logprobs=rarely(st.just(1)),
        keep=rarely(st.sampled_from([0, 90])),
        streams=rarely(st.booleans()),
        copies=st.sampled_from([1, 1, 3]),
    )
    def submit(self, data, fresh, max_tokens, copies, image, logprobs, keep, streams, **more):
        prompt, images = [], []
        if self.names:  # it begins as an earlier request did, answer included
            earlier = data.draw(st.sampled_from(self.names))
            prompt = list(self.engine.requests[earlier].all_token_ids)
            prompt = prompt[: len(prompt) - data.draw(st.integers(0, len(prompt)))]
            images = self.images[earlier]
        prompt = (prompt + fresh or [0])[: MAX_LENGTH - 4]
        if image:
            images = [(image[0], image[0] + 5, image[1])]
        images = [item for item in images if item[1] <= len(prompt)]
        sampling = SamplingParams(
            max_tokens=min(max_tokens, MAX_LENGTH - len(prompt)),
            ignore_eos=True,
            prompt_logprobs=logprobs,
            extra_args=None if keep is None else {"kvstate_priority": keep},
        )
        for _ in range(copies):
            name = str(len(self.names))
            if self.has_connector:
                self.scheduler.connector.offers[name] = self._offer(data, len(prompt), streams)
            self.engine.add(
                name,
                prompt,
                sampling=sampling,
                images=images,
                priority=more["priority"],
                cache_salt=more["salt"],
                lora_request=more["adapter"],
                resumable=bool(streams),
            )
            self.names.append(name)
            self.images[name] = images
            if not streams:
                self.texts[name] = Text(self.engine.requests[name]), len(prompt)

    def _offer(self, data, length, streams):
        is_async = data.draw(st.booleans())
        can_fail = is_async or self.may_fail_at_once
        return Offer(
            num_tokens=length - data.draw(st.integers(0, length)),
            is_async=is_async,
            fails_at=data.draw(rarely(st.integers(0, 9))) if can_fail else None,
            sends=not streams and data.draw(st.booleans()),
        )

    @precondition(lambda self: self.scheduler.has_requests())
    @rule(count=st.integers(1, 8), transfers_end=st.booleans())
    def step(self, count, transfers_end):
        for _ in range(count):
            self.engine.step(transfers_end=transfers_end)

    @precondition(lambda self: self.scheduler.requests)
    @rule(data=st.data())
    def abort(self, data):
        name = data.draw(st.sampled_from(sorted(self.scheduler.requests)))
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def _paused_sessions(self):
        paused = RequestStatus.WAITING_FOR_STREAMING_REQ
        return [request for request in self.scheduler.requests.values() if request.status == paused]

    @precondition(lambda self: self._paused_sessions())
    @rule(more=tokens.filter(len))
    def stream_more(self, more):
        session = self._paused_sessions()[0]
        if session.num_tokens + len(more) + 3 <= MAX_LENGTH:
            self.engine.add(session.request_id, more, max_tokens=3, resumable=True)
            self.seen["streamed"] += 1

    @precondition(lambda self: self.names)
    @rule(by_force=st.booleans())
    def reset(self, by_force):
        # vLLM can force it only if all that hold blocks are running.
        by_force &= not self.has_connector and not self.scheduler.kv_holding_waiting
        if self.scheduler.reset_prefix_cache(reset_running_requests=by_force):
            assert self.cache.num_cached_blocks == 0
            self.seen["reset"] += 1

    def teardown(self):
        if self.engine is None:
            return
        try:
            self._drain()
        finally:
            self.scheduler.shutdown()

    def _drain(self):
        sessions = [name for name in self.names if name not in self.texts]
        self.scheduler.finish_requests(sessions, RequestStatus.FINISHED_ABORTED)
        self.engine.run()
        assert not self.engine.errors
        assert self.scheduler.get_kv_cache_usage() == 0
        for name, (text, start) in self.texts.items():
            answer = self.engine.outputs[name]
            assert answer == [text.token(start + index) for index in range(len(answer))]
        self.seen.update(self.engine.seen)
        self.seen["preempted"] += sum(r.num_preemptions for r in self.engine.requests.values())


@pytest.mark.parametrize("has_connector", [False, True], ids=["alone", "connector"])
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle"])
def test_every_step_reads_the_kv_of_its_own_tokens(drafter, has_connector):
    seen = Counter()
    examples = os.environ.get("KVSTATE_EXAMPLES")
    run_state_machine_as_test(
        lambda: Traffic(seen, drafter, has_connector),
        settings=settings(
            max_examples=int(examples or 40),
            stateful_step_count=30,
            derandomize=examples is None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    expected = {"hit", "preempted", "resumed", "reset"}
    expected |= {"loaded", "failed", "sent"} if has_connector else {"copied"}
    expected |= {"rejected"} if drafter else set()
    assert expected <= set(+seen)
