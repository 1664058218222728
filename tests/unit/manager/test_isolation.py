"""Interrupts, other threads, sinks and policies cannot leave the cache wrong."""

import gc
import logging
import sys
from array import array
from contextlib import suppress
from enum import StrEnum
from itertools import count
from threading import Thread

import numpy as np
import pytest

from kvstate import (
    CacheClosed,
    CacheConfig,
    ConcurrentUse,
    ConfigError,
    InvalidTokens,
    KVCacheManager,
    KVStateError,
    Media,
    PluginError,
    PriorityRange,
    Retention,
    ReuseScope,
    RouterFeed,
    replay,
)
from kvstate.planning import hits
from kvstate.policies.lru import LeastRecentlyUsed
from tests.helpers import make_cache, record, run, span, start

COMMANDS = {
    "admit": lambda cache, beam: cache.admit([*span(1, 5), *span(30, 40)]),
    "append": lambda cache, beam: cache.append([beam], [7]),
    "extend": lambda cache, beam: cache.extend(beam, span(7, 12)),
    "release": lambda cache, beam: cache.release(beam),
    "pin": lambda cache, beam: cache.pin(span(1, 6), duration=1),
    "clear": lambda cache, beam: cache.clear(),
}


def interrupted(call, point):
    """Whether the call got as far as this point, counted in function entries and returns."""
    points = count()

    def hook(frame, event, argument):
        if next(points) == point:
            raise KeyboardInterrupt

    gc.disable()  # its callbacks would swallow the interrupt
    try:
        sys.setprofile(hook)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        gc.enable()
    return False


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_an_interrupt_anywhere_leaves_the_cache_whole_or_closed(command, caplog):
    caplog.set_level(logging.CRITICAL + 1, "kvstate")

    def attempt(point):
        cache = make_cache(6, verify=False)
        events = record(cache)
        run(cache, span(11, 22))
        beam = cache.fork(start(cache, span(1, 6)))
        cut_short = interrupted(lambda: command(cache, beam), point)
        try:
            cache.can_admit([1])
        except CacheClosed:
            cache.close()
            return cut_short, None
        assert len(events) == cache.stats().events - 1
        return cut_short, (cache.snapshot(), beam.tokens, len(cache.pins))

    whole = [attempt(0)[1], attempt(-1)[1], None]
    for point in count():
        cut_short, outcome = attempt(point)
        assert outcome in whole
        if not cut_short:
            break
    assert point > 10


def in_another_thread(call):
    outcome = []

    def attempt():
        try:
            outcome.append(call())
        except KVStateError as error:
            outcome.append(type(error))

    thread = Thread(target=attempt)
    thread.start()
    thread.join()
    return outcome[0]


@pytest.mark.parametrize("where", ["sink", "policy"])
def test_a_second_thread_is_refused_during_a_command_and_harms_nothing(where):
    seen = []

    def intrude(*_):
        if not seen:
            calls = [lambda: cache.admit([5]), lambda: cache.match([5]), cache.snapshot]
            seen.extend(map(in_another_thread, [*calls, cache.clear, cache.close]))
            assert in_another_thread(cache.stats).requests == 1

    class Intruding(LeastRecentlyUsed):
        releasing = intrude

    cache = make_cache(factory=(lambda *_: Intruding()) if where == "policy" else None)
    sequence = start(cache, span(1, 8))
    if where == "sink":
        cache.subscribe(intrude)
    cache.release(sequence)
    assert seen == [ConcurrentUse] * 5
    assert in_another_thread(lambda: cache.admit(span(1, 9)).num_reused_tokens) == 8
    cache.close()


def test_a_lookup_that_a_command_overlaps_keeps_no_stale_hit(monkeypatch):
    cache = make_cache(3, verify=False)
    found = cache.lookup(span(1, 9))
    run(cache, span(1, 8))

    def overlapped(*arguments):
        monkeypatch.undo()
        hit = hits.find_hit(*arguments)
        in_another_thread(lambda: run(cache, span(21, 32)))
        return hit

    monkeypatch.setattr(hits, "find_hit", overlapped)
    assert found.num_tokens == 8
    assert cache.admit(found).num_reused_tokens == 0


def test_a_sink_that_edits_its_events_changes_nothing_for_others(tmp_path):
    def vandal(events):
        for event in events:
            getattr(event, "blocks", array("i")).append(0)
        events.clear()

    with KVCacheManager(CacheConfig(num_blocks=8), log=tmp_path / "log") as cache:
        cache.subscribe(vandal)
        events = record(cache)
        run(cache, span(1, 40))
        live = cache.snapshot()
        assert [event.blocks.tolist() for event in events[1:4]] == [[0, 1, 2]] * 3
    assert replay(tmp_path / "log", until=live.last_event).snapshot() == live


@pytest.mark.parametrize(
    "edit",
    [
        lambda run: setattr(run, "priority", 99),
        lambda run: run.blocks.reverse(),
        lambda run: run.tokens.clear(),
        lambda run: run.parent.children.clear(),
        lambda run: setattr(run.parent, "holders", 1),
    ],
)
def test_a_policy_cannot_change_the_tree(edit):
    class Vandal(LeastRecentlyUsed):
        def offer(self, run):
            run.tag = "allowed"
            super().offer(run)
            edit(run)

    plain, cache = make_cache(), make_cache(factory=lambda *_: Vandal())
    for each in (plain, cache):
        run(each, span(1, 12))
        run(each, span(21, 44))
    assert cache.snapshot() == plain.snapshot()
    with suppress(PluginError):
        cache.close()


def test_subclasses_of_plain_values_reach_sinks_as_plain_values(tmp_path):
    class Name(StrEnum):
        ADA = "ada"

    class Tenant(ReuseScope, frozen=True):
        plan: object = object()

    media = [Media(1, 9, np.array([b"x" * 32])[0])]
    scope = Tenant(np.str_("lora"), Name.ADA)
    retention = Retention(ranges=[PriorityRange(0, None, np.int64(80), np.float64(9))])
    with KVCacheManager(CacheConfig(num_blocks=8), log=tmp_path / "log") as cache:
        feed = RouterFeed(cache)
        run(cache, span(1, 40), scope, media=media, request_id=np.str_("r"), retention=retention)
        cache.pin(span(1, 40), scope, media=media, name=np.str_("p"), duration=np.float32(1))
        assert feed.drain() is not None
        assert cache.match(span(1, 41), ReuseScope("lora", "ada"), media=media) == 40
        live = cache.snapshot()
    assert replay(tmp_path / "log", until=live.last_event).snapshot() == live


def test_a_masked_array_is_not_tokens():
    with pytest.raises(InvalidTokens, match="masked"):
        make_cache().admit(np.ma.array([1, -2, 3], mask=[0, 1, 0], dtype=np.int32))


def test_a_clock_that_gives_no_time_is_refused():
    times = iter([0.0, float("nan"), 1.0])
    cache = make_cache(clock=lambda: next(times))
    with pytest.raises(ConfigError, match="clock"):
        cache.admit([1])
    assert cache.admit([1]).id == 1
