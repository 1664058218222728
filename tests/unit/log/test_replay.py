import shutil
import subprocess
import sys
import time
from enum import StrEnum

import numpy as np
import pytest

from kvstate import Budget, CacheConfig, InvalidArgument, KVCacheManager, ReuseScope, replay
from kvstate.log import (
    LogConfig,
    LogReader,
    decode_events,
    decode_snapshot,
    encode_events,
    encode_snapshot,
)
from kvstate.log.format.versions import FORMAT
from kvstate.model import EVENT_TYPES, ModelState, fold
from tests.helpers import record as record_events
from tests.story import HYBRID, PROMPT, STABLE, SWAPPING, WITH_A_STORE, tell, tell_of_a_store
from tests.unit.gpu.support import make_pool
from tests.unit.log.support import PLAIN, RICH, record, serve, serve_many, split


@pytest.mark.parametrize("checkpoint_events", [None, 25])
def test_every_event_can_be_replayed_to(tmp_path, checkpoint_events):
    path = tmp_path / "run.kvlog"
    events, snapshots = record(LogConfig(path, checkpoint_events=checkpoint_events), num_steps=50)
    reader, model = LogReader(path), ModelState.empty(RICH.layout)
    assert list(reader.events(1)) == events
    assert bool(reader.checkpoints) == bool(checkpoint_events)
    for event in reader.events():
        fold(model, event)
        assert replay(reader, until=event.number).snapshot() == model.snapshot()
    for snapshot in snapshots:
        assert replay(reader, until=snapshot.last_event).snapshot() == snapshot
    assert replay(str(path)).snapshot() == snapshots[-1]


def test_every_kind_of_event_survives_encoding():
    unseen = set(EVENT_TYPES[1:])
    for config in (SWAPPING, STABLE, HYBRID):
        cache = KVCacheManager(config)
        events = record_events(cache)
        for _ in tell(cache):
            assert decode_snapshot(encode_snapshot(cache.snapshot())) == cache.snapshot()
        unseen -= set(map(type, events))
        assert decode_events(encode_events(events, config.layout), config.layout) == events
    events = record_events(cache := KVCacheManager(WITH_A_STORE, make_pool(WITH_A_STORE)))
    tell_of_a_store(cache)
    assert decode_events(encode_events(events, cache.layout), cache.layout) == events
    assert not unseen - set(map(type, events))
    assert decode_events(encode_events([], RICH.layout), RICH.layout) == []


def answers(cache):
    prompts = [[*PROMPT[:length], *[7] * extra] for length in (1, 6, 13) for extra in (0, 9, 25)]
    return (
        [(cache.match(prompt), cache.lookup(prompt).num_host_tokens) for prompt in prompts],
        [cache.can_admit(p, reserve=budget) for p in prompts for budget in (None, Budget(8))],
        (cache.available_tokens(), cache.num_available_blocks),
        cache.stats(),
    )


@pytest.mark.parametrize("checkpoint_events", [None, 7])
@pytest.mark.parametrize("config", [SWAPPING, STABLE, HYBRID], ids=["swapping", "stable", "hybrid"])
def test_a_replay_answers_as_the_live_cache_did(tmp_path, config, checkpoint_events):
    log = LogConfig(tmp_path / "log", checkpoint_events=checkpoint_events)
    with KVCacheManager(config, log=log) as cache:
        live = {}
        for _ in tell(cache):
            cache.flush()  # or the backlog would be in the live figures
            live[cache.stats().events - 1] = answers(cache)
    reader = LogReader(log.path)
    assert bool(reader.checkpoints) == bool(checkpoint_events)
    assert {event: answers(replay(reader, event)) for event in live} == live


@pytest.mark.parametrize("checkpoint_events", [None, 1])
def test_a_replay_knows_of_reservations_and_pins(tmp_path, checkpoint_events):
    log = LogConfig(tmp_path / "log", checkpoint_events=checkpoint_events)
    with KVCacheManager(CacheConfig(num_blocks=8, tokens_per_block=4), log=log) as cache:
        serve(cache, range(8))
        cache.pin(range(8), duration=1000)
        cache.admit([9] * 4, reserve=Budget(max_new_tokens=12))
        replayed = replay(log.path)
        assert (replayed.num_available_blocks, replayed.available_tokens()) == (5, 8)
        assert (replayed.can_admit([5] * 8), replayed.can_admit([5] * 9)) == (True, False)


def test_a_capped_log_has_answers_but_no_totals(tmp_path):
    with KVCacheManager(PLAIN, log=LogConfig(tmp_path / "log", max_bytes=1 << 16)) as cache:
        while (tmp_path / "log" / "00000000.kvlog").exists():
            serve_many(cache, range(40))
            cache.flush()
        replayed = replay(tmp_path / "log")
        assert replayed.match([0] * 9) == cache.match([0] * 9) == 8
        with pytest.raises(InvalidArgument, match="lacks events, so it has no totals"):
            replayed.stats()


def test_an_open_log_replays_in_its_own_process_and_can_be_copied(tmp_path):
    path, copy = tmp_path / "run.kvlog", tmp_path / "copy"
    with KVCacheManager(PLAIN, log=LogConfig(path, flush_interval=10)) as cache:
        serve_many(cache, range(5))
        assert replay(path).snapshot() == cache.snapshot()
        cache.admit([1, 2, 3])
        cache.flush()
        assert cache.stats().sink_backlog == 0
        shutil.copy(path, copy)
        assert replay(copy).snapshot() == cache.snapshot()
        assert not LogReader(path).closed
    assert LogReader(path).closed


def test_ranges_of_events(tmp_path):
    events, _ = record(LogConfig(tmp_path / "log", checkpoint_events=20), num_steps=40)
    reader = LogReader(tmp_path / "log")
    assert (reader.first_event, reader.last_event) == (0, len(events))
    for start in range(1, len(events) + 3):
        for length in (0, 1, 30):
            wanted = events[start - 1 : start - 1 + length]
            assert list(reader.events(start, start + length)) == wanted
    for number in reader.checkpoints:
        assert next(reader.read(number + 1)).snapshot.last_event == number


@pytest.mark.parametrize("until", [-1, 10**30, 1.5, "3", True])
def test_an_event_that_is_not_there_is_refused(tmp_path, until):
    record(tmp_path / "log", num_steps=3)
    with pytest.raises(InvalidArgument, match=r"no event|number of an event"):
        replay(tmp_path / "log", until=until)


def test_the_header_has_the_config_and_both_clocks(tmp_path):
    before = time.time()
    KVCacheManager(RICH, log=tmp_path / "log", clock=lambda: 500.0).close()
    header = LogReader(tmp_path / "log").header
    assert (header.format, header.layout) == (FORMAT, RICH.layout)
    assert CacheConfig(**header.config) == RICH
    assert before + 59 < header.wall_time_of(560.0) < time.time() + 61


def test_a_prompt_is_written_once(tmp_path):
    config = CacheConfig(num_blocks=8, tokens_per_block=1000)
    with KVCacheManager(config, log=LogConfig(tmp_path / "log", flush_interval=10)) as cache:
        for number in range(30):
            serve(cache, [number] * 4000)
    prompt_bytes = 30 * 4000 * 4
    assert prompt_bytes < (tmp_path / "log").stat().st_size < 1.1 * prompt_bytes


def test_a_prompt_that_many_groups_store_still_decodes(tmp_path):
    config = CacheConfig(num_blocks=8, tokens_per_block=2, groups=[{}] * 9)
    events, _ = record(tmp_path / "log", config=config, num_steps=20)
    assert list(LogReader(tmp_path / "log").events(1)) == events


def test_a_long_log_has_many_records_and_checkpoints_by_default(tmp_path):
    config = CacheConfig(num_blocks=4, tokens_per_block=1, verify=False)
    with KVCacheManager(config, log=tmp_path / "log") as cache:
        sequence = cache.admit([0])
        for _ in range(17_000):
            cache.extend(sequence, [1])
            cache.truncate(sequence, 1)
    assert len(LogReader(tmp_path / "log").checkpoints) == 1
    assert max(head.num_events for head, _ in split((tmp_path / "log").read_bytes())) < 600


def test_numpy_values_and_kinds_of_string_are_logged_as_their_values(tmp_path):
    class Tenant(StrEnum):
        A = "a"

    with KVCacheManager(PLAIN, log=tmp_path / "log") as cache:
        scope = ReuseScope(np.str_("adapter"), Tenant.A)
        sequence = cache.admit(np.arange(20), scope, request_id=np.str_("r"))
        cache.commit(sequence, np.int64(9))
        cache.truncate(sequence, np.int32(10))
        assert replay(tmp_path / "log").snapshot() == cache.snapshot()


def test_the_log_tools_import_neither_torch_nor_the_cipher():
    script = (
        "import sys, kvstate.log, kvstate.metrics, kvstate.cli.commands.verify;"
        "sys.exit('torch' in sys.modules or 'cryptography' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
