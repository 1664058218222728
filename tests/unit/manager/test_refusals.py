"""A refused or invalid call names its cause, changes nothing and emits nothing."""

import pickle
import subprocess
import sys
from uuid import UUID

import numpy as np
import pytest

from kvstate import (
    AttentionGroup,
    Budget,
    CacheClosed,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    InvalidSequence,
    InvalidTokens,
    InvariantViolation,
    Media,
    OutOfBlocks,
    PluginError,
    PriorityRange,
    RequestTooLarge,
    Retention,
    ReuseScope,
    WarmupPlan,
)
from kvstate.state.space import BlankStack
from tests.helpers import make_cache, record, run, span, start

BAD_TOKENS = [
    ([1, -2], "token 1 is negative"),
    ([1] * 2000 + [-2], "token 2000 is negative"),
    ([2**31], "token 0 is too large"),
    ([1, 10**5000], "token 1 is too large"),
    ([1, 2.0], "token 1 is not an integer"),
    ([1, None], "token 1 is not an integer"),
    ([[1, 2]], "token 0 is nested"),
    (["a"], "token 0 is text"),
    ("hello", "not str"),
    (b"hello", "not bytes"),
    (None, "not NoneType"),
    (np.array([1, -1], np.int32), "token 1 is negative"),
    (np.array([1, 2**32 + 5]), "token 1 is too large"),
    (np.array([2**63], np.uint64), "token 0 is too large"),
    (np.array([1.0]), "not float64"),
    (np.array([True]), "not bool"),
    (np.ones((1, 3), int), r"shape is \(1, 3\)"),
    (range(10**12), "limit of 4,194,304"),
]

BAD_CALLS = [
    (lambda c, s: c.admit([]), "at least one token"),
    (lambda c, s: c.admit([1], "tenant"), "must be a ReuseScope"),
    (lambda c, s: c.admit([1], ReuseScope(salt="")), "salt must be a string"),
    (lambda c, s: c.admit([1], ReuseScope(lora="\ud800")), "not valid Unicode"),
    (lambda c, s: c.admit([1], request_id=1.5), "request_id"),
    (lambda c, s: c.admit([1], media=[Media(0, 2, b"x")]), "past 1 tokens"),
    (lambda c, s: c.admit([1] * 4, media=[Media(0, 2, b"x"), Media(1, 3, b"y")]), "overlap"),
    (lambda c, s: c.admit([1], media=[(0, 1, b"x")]), "list of Media"),
    (lambda c, s: c.admit([1], media=[Media(1, 1, b"x")]), "start < end"),
    (lambda c, s: c.admit([1], media=[Media(0, 1, "x")]), "digest"),
    (lambda c, s: c.admit([1], retention=50), "must be a Retention"),
    (lambda c, s: c.admit([1], reserve=5), "must be a Budget"),
    (lambda c, s: c.admit([1], reserve=Budget(beam_width=0)), "beam_width"),
    (lambda c, s: c.admit([1], chunk_tokens=0), "chunk_tokens"),
    (lambda c, s: c.admit([1], headroom=np.array([1, 2])), "headroom must be an integer"),
    (lambda c, s: c.admit([1], loaded_tokens=0.0), "loaded_tokens must be an integer"),
    (lambda c, s: c.admit(c.lookup([1]), media=np.array([0, 1])), "a lookup has its own"),
    (lambda c, s: c.commit(s, 7), "from 0 to 6"),
    (lambda c, s: c.commit(s, 1.0), "must be an integer"),
    (lambda c, s: c.truncate(s, 5), "6 are committed"),
    (lambda c, s: c.truncate(s, 7), "from 1 to 6"),
    (lambda c, s: c.append([s], [1, 2]), "one token for each"),
    (lambda c, s: c.append([s, s], [1, 2]), "listed twice"),
    (lambda c, s: c.append(s, [1]), "a list of sequences"),
    (lambda c, s: c.append([s, None], [1, 2]), "expected a sequence"),
    (lambda c, s: c.append([[s]], [1]), "expected a sequence"),
    (lambda c, s: c.reorder([s], [0, 1]), "a parent"),
    (lambda c, s: c.add_dummy_sequences([3, 0]), "length"),
    (lambda c, s: c.release_scopes(), "either lora or salt"),
    (lambda c, s: c.pin([99]), "none of these tokens are cached"),
    (lambda c, s: c.pin(span(1, 4), duration=float("nan")), "duration"),
    (lambda c, s: c.release_hold(s), "expected a Hold"),
    (lambda c, s: c.subscribe(None), "callable"),
    (lambda c, s: s.block_table(1), "group"),
    (lambda c, s: c.admit([1], store="false"), "store must be True or False"),
    (lambda c, s: c.admit([1], store=np.array([1, 0])), "store must be True or False"),
    (lambda c, s: c.commit(s, within_windows=np.array([1, 0])), "True or False"),
    (lambda c, s: c.admit([1], media=np.array([0, 1])), "list of Media"),
    (lambda c, s: c.admit([1], media=Media(0, 1, b"x")), "list of Media"),
    (lambda c, s: c.admit([1], media=[Media(0.0, 1, b"x")]), "start must be an integer"),
    (lambda c, s: c.reorder([s], 0), "a list of parents"),
    (lambda c, s: c.add_dummy_sequences(np.array(3)), "a list of prompt lengths"),
    (lambda c, s: c.pin(span(1, 4), duration=10**400), "duration"),
    (lambda c, s: c.pin_prompts(None, print), "a list of prompts"),
    (lambda c, s: c.pin_prompts([[9]], None), "prefill must be a callable"),
    (lambda c, s: c.pin_prompts([[8], [9]], print, names="ab"), "a list of names"),
    (lambda c, s: WarmupPlan(c, 8, 16), "a list of batch sizes"),
    (lambda c, s: WarmupPlan(c.config, [8], 16), "target must be a KVCacheManager"),
    (lambda c, s: WarmupPlan(c, [8], 16, draft=c), "a manager of its own"),
]


@pytest.fixture
def busy():
    """A cache and a running sequence, which the test must leave as they are."""
    cache = make_cache()
    sequence = start(cache, span(1, 6), request_id="first")
    before, events = cache.snapshot(), record(cache)
    yield cache, sequence
    assert (cache.snapshot(), events, sequence.tokens) == (before, [], span(1, 6))
    run(cache, span(1, 9))


@pytest.mark.parametrize(("tokens", "cause"), BAD_TOKENS, ids=lambda v: type(v).__name__)
def test_bad_tokens(busy, tokens, cause):
    cache, sequence = busy
    for call in (cache.admit, cache.match, cache.can_admit, cache.release_subtree, cache.pin):
        with pytest.raises(InvalidTokens, match=cause):
            call(tokens)
    with pytest.raises(InvalidTokens, match=cause):
        cache.extend(sequence, tokens)
    with pytest.raises(InvalidTokens):
        cache.append([sequence], tokens)


@pytest.mark.parametrize(("call", "cause"), BAD_CALLS)
def test_bad_arguments(busy, call, cause):
    with pytest.raises(InvalidArgument, match=cause):
        call(*busy)


def test_numpy_scalars_and_uuids_count_as_plain_values():
    cache, media = make_cache(), [Media(np.int64(0), np.int32(2), b"x")]
    assert repr(media) == repr([Media(0, 2, b"x")])
    sequence = start(cache, span(1, 5), media=media, request_id=np.int64(7), store=np.True_)
    assert sequence.request_id == "7"
    assert cache.pin(span(1, 4), media=media, duration=np.float32(2)).expires_at == 2
    assert cache.admit([9], request_id=UUID(int=1)).request_id == str(UUID(int=1))


def test_a_full_pool_says_who_holds_it(busy):
    with pytest.raises(OutOfBlocks, match=r"needs 7 blocks and has 6 .*'first': 2") as refusal:
        busy[0].admit(span(101, 128))
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.needed, copy.available) == (OutOfBlocks, 7, 6)
    assert copy.holders == {"request 'first'": 2}


def test_a_refusal_names_the_largest_holders_without_the_blocks_behind_their_windows():
    cache = make_cache(9, groups=[AttentionGroup(window=5)])
    for number in range(6):
        start(cache, [number] * 4, request_id=number)
    start(cache, [7] * 9, request_id="long")
    with pytest.raises(OutOfBlocks) as refusal:
        cache.admit([8] * 5)
    assert refusal.value.holders == {
        "request 'long'": 2,
        **{f"request '{number}'": 1 for number in range(4)},
        "2 more of kind request": 2,
    }


def test_beams_that_would_just_fill_an_empty_pool_are_told_to_wait():
    cache = make_cache(3)
    beams = cache.reorder([start(cache, span(1, 4))], [0, 0])
    cache.admit([9])
    with pytest.raises(OutOfBlocks) as refusal:
        cache.append(beams, [5, 6])
    assert not isinstance(refusal.value, RequestTooLarge)


def test_a_request_that_can_never_fit_has_its_own_error(busy):
    cache, sequence = busy
    with pytest.raises(RequestTooLarge, match=r"needs 9 blocks .* the pool has 8"):
        cache.admit(span(1, 33))
    with pytest.raises(RequestTooLarge, match="needs 9 blocks"):
        cache.extend(sequence, span(7, 33))
    with pytest.raises(RequestTooLarge, match="needs 9 blocks"):
        cache.admit([1], reserve=Budget(beam_width=9))


def test_a_decode_step_is_all_or_nothing():
    cache = make_cache(4)
    batch = [start(cache, span(10 * row, 10 * row + 2)) for row in range(3)]
    cache.append(batch, [7, 7, 7])
    before = cache.snapshot()
    with pytest.raises(OutOfBlocks):
        cache.append(batch, [8, 8, 8])
    assert cache.snapshot() == before
    assert [sequence.num_tokens for sequence in batch] == [4, 4, 4]


def test_released_and_foreign_sequences(busy):
    other = make_cache()
    foreign = start(other, span(1, 6))
    with pytest.raises(InvalidSequence, match="another manager"):
        busy[0].release(foreign)
    other.append([foreign], [7])
    other.release(foreign)
    for call in (other.release, other.commit, other.fork, lambda s: other.append([s], [8])):
        with pytest.raises(InvalidSequence, match="was released"):
            call(foreign)


def test_a_sequence_cannot_grow_past_the_length_limit():
    cache = make_cache(max_tokens=6)
    sequence = start(cache, span(1, 5))
    cache.append([sequence], [6])
    assert not cache.can_append([sequence])
    for call in (lambda: cache.append([sequence], [7]), lambda: cache.extend(sequence, [7])):
        with pytest.raises(InvalidTokens, match="limit of 6"):
            call()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CacheConfig(num_blocks=0), "num_blocks: .* greater than or equal to 1"),
        (lambda: CacheConfig(num_blocks=True), "a number is needed"),
        (lambda: CacheConfig(num_blocks=10**12), "num_blocks: .* less than"),
        (lambda: CacheConfig(num_blocks=1, block_size=4), "block_size: Extra"),
        (lambda: CacheConfig(num_blocks=1, policy="fifo"), "'lru' or 'adaptive'"),
        (lambda: CacheConfig(num_blocks=1, groups=[]), "groups"),
        (lambda: make_cache(pool="run.kvlog"), "pool must be a BlockPool"),
        (lambda: make_cache(factory="adaptive"), "name a built-in one"),
        (lambda: make_cache(factory=lambda group, size: None), "derive it from EvictionPolicy"),
        (lambda: make_cache(clock=12.5), "clock must be a function"),
        (lambda: AttentionGroup(window=0), "window"),
        (lambda: PriorityRange(priority=101), "priority"),
        (lambda: PriorityRange(start=4, end=4, priority=1), "above start"),
        (lambda: Retention(ranges=[PriorityRange(priority=1)] * 2), "overlap"),
    ],
)
def test_bad_settings(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


@pytest.mark.parametrize("fault", [lambda cache: 1 / 0, lambda cache: cache.clear()])
def test_a_failing_sink_is_dropped_and_reported(fault, caplog):
    cache = make_cache()
    cache.subscribe(lambda events: fault(cache))
    events = record(cache)
    run(cache, span(1, 8))
    assert cache.match(span(1, 9)) == 8
    assert [event.number for event in events] == span(1, 5)
    assert cache.stats().plugin_failures == 1
    assert "plugin failed" in caplog.text
    with pytest.raises(PluginError):
        cache.close()
    assert cache.num_cached_blocks == 0


def test_a_sink_cannot_close_the_cache_under_a_command():
    cache = make_cache()
    cache.subscribe(lambda events: cache.close())
    run(cache, span(1, 8))
    assert cache.match(span(1, 9)) == 8
    with pytest.raises(PluginError, match="a sink may read"):
        cache.close()


def test_the_model_stops_a_bad_event_before_the_live_state_sees_it(monkeypatch):
    cache = make_cache()
    held = start(cache, span(1, 4))
    monkeypatch.setattr(BlankStack, "peek", lambda self, count: self._ids[:count])
    with pytest.raises(InvariantViolation, match=r"event 5 \(Allocated\).*life-cycle.*block 0"):
        cache.admit([9])
    assert cache.snapshot().last_event == 4
    with pytest.raises(CacheClosed, match="life-cycle"):
        cache.release(held)
    cache.close()


def test_a_sink_may_ask_what_fits():
    cache, answers = make_cache(), []
    sequence = start(cache, span(1, 4))
    cache.subscribe(
        lambda events: answers.append(
            (cache.can_admit([9]), cache.can_append([sequence]), cache.available_tokens())
        )
    )
    cache.pin(span(1, 4), duration=5)
    assert answers == [(True, True, 28)]


def test_an_interrupt_that_emitted_nothing_still_stops_the_cache(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    cache = make_cache()
    sequence = start(cache, span(1, 5))
    with monkeypatch.context() as patch:
        patch.setattr("kvstate.manager.decoding.deque", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cache.append([sequence], [6])
    with pytest.raises(CacheClosed, match="KeyboardInterrupt"):
        cache.append([sequence], [6])


def test_beams_that_can_never_fit_are_not_told_to_wait():
    cache = make_cache(32, tokens_per_block=32)
    beams = cache.reorder([start(cache, span(1, 1023))], [0] * 32)
    with pytest.raises(RequestTooLarge, match="needs 63 blocks"):
        cache.append(beams, range(32))


def test_importing_and_refusing_load_no_torch_and_print_nothing():
    program = """
import sys, kvstate
try:
    kvstate.KVCacheManager(kvstate.CacheConfig(num_blocks=1)).admit(range(99))
except kvstate.OutOfBlocks:
    sys.exit(bool({"torch", "zmq", "transformers"} & set(sys.modules)))
sys.exit(2)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
