import gzip
import random
import time
from contextlib import suppress

import pytest
from msgspec.structs import replace

from kvstate import (
    AttentionGroup,
    CacheConfig,
    KVCacheManager,
    LogConfig,
    OutOfBlocks,
    RouterFeed,
)
from kvstate.audit import audit_capture
from kvstate.log import LogReader, LogWriter
from kvstate.model import Evicted
from tests.hybrid_traffic import ARENA, traffic
from tests.story import STABLE, tell
from tests.unit.audit.captures import audit, kinds, line

PLAIN = CacheConfig(num_blocks=8, tokens_per_block=2)
TIERED = CacheConfig(
    num_blocks=8,
    tokens_per_block=2,
    host_blocks=6,
    groups=[AttentionGroup(), AttentionGroup(window=3)],
)


def serve(cache):
    rng = random.Random(0)
    for _ in range(80):
        tokens = rng.choices(range(2), k=rng.randint(1, 10))
        with suppress(OutOfBlocks):
            sequence = cache.admit(tokens)
            cache.commit(sequence)
            cache.release(sequence)
        if rng.random() < 0.1:
            cache.release_subtree(tokens[:4])
        yield


def write_log(log):
    with KVCacheManager(PLAIN, log=log) as cache:
        list(serve(cache))


@pytest.mark.parametrize("config", [PLAIN, TIERED], ids=["plain", "tiered"])
def test_a_log_has_the_caches_blocks_until_it_is_closed(tmp_path, config):
    with KVCacheManager(config, log=tmp_path / "log") as cache:
        list(serve(cache))
        result = audit_capture(tmp_path / "log")
        assert result.live_blocks == cache.num_cached_blocks > 0
        assert result.events == cache.stats().events
    result = audit_capture(tmp_path / "log")
    assert (result.format, result.live_blocks, result.findings) == ("kvstate", 0, ())
    assert all(use.stored == use.removed > 0 for use in result.streams[0].tiers)
    assert all(pool.peak == pool.capacity for pool in result.streams[0].pools)


def test_states_count_and_relocations_do_not(tmp_path):
    with KVCacheManager(ARENA, log=tmp_path / "log") as cache:
        list(traffic(cache, 0, 200))
        result = audit_capture(tmp_path / "log")
        assert (result.findings, result.live_blocks) == ((), cache.num_cached_blocks)
    assert "Relocated" in {event.kind for event in LogReader(tmp_path / "log").events()}
    tiers = audit_capture(tmp_path / "log").streams[0].tiers
    assert all(use.stored == use.removed > 0 for use in tiers)


def test_shared_ids_are_one_pool_without_the_reserved_ones(tmp_path):
    with KVCacheManager(STABLE, log=tmp_path / "log") as cache:
        for _ in tell(cache):
            result = audit_capture(tmp_path / "log")
            assert (result.findings, result.live_blocks) == ((), cache.num_cached_blocks)
    pools = [(pool.group, pool.tier, pool.capacity) for pool in result.streams[0].pools]
    assert pools == [(None, "device", 24), (None, "host", 4)]


@pytest.mark.parametrize("shape", ["map", "array"])
def test_the_router_feed_has_no_findings(tmp_path, shape):
    cache = KVCacheManager(TIERED)
    feed = RouterFeed(cache, shape=shape)
    payloads = [payload for _ in serve(cache) if (payload := feed.drain())]
    result = audit(tmp_path, [line(*pair) for pair in enumerate(payloads)], capacity=16)
    full = sum(len(run.tokens) // 8 for run in cache.snapshot().runs if run.blocks)
    assert (result.findings, result.live_blocks) == ((), full)


def test_a_capped_log_starts_from_its_checkpoint(tmp_path):
    with KVCacheManager(PLAIN, log=LogConfig(tmp_path / "log", max_bytes=1 << 16)) as cache:
        while (tmp_path / "log" / "00000000.kvlog").exists():
            list(serve(cache))
            cache.flush()
        result = audit_capture(tmp_path / "log")
        assert (result.findings, result.live_blocks) == ((), cache.num_cached_blocks)
    assert result.streams[0].starts_mid_stream


def test_an_event_that_breaks_a_rule_is_a_proof(tmp_path):
    write_log(tmp_path / "honest")
    commands = list(LogReader(tmp_path / "honest").read(checkpoints=False))
    first = next(e for command in commands for e in command if type(e) is Evicted)
    forged = replace(first, blocks=first.blocks * 2)
    writer = LogWriter(tmp_path / "forged", PLAIN, KVCacheManager(PLAIN).snapshot, time.monotonic)
    for command in commands:
        writer([forged if event is first else event for event in command])
    writer.close()
    result = audit_capture(tmp_path / "forged")
    assert (kinds(result), result.first_bad_event) == (["broken_rule"], first.number)
    assert result.events == first.number


def test_a_capacity_below_the_logs_own_is_checked(tmp_path):
    write_log(tmp_path / "log")
    assert kinds(audit_capture(tmp_path / "log", capacity=7)) == ["leak"]


def test_compressed_cut_and_damaged_logs(tmp_path, run_cli):
    write_log(tmp_path / "log")
    content, other = (tmp_path / "log").read_bytes(), tmp_path / "other"
    other.write_bytes(gzip.compress(content))
    assert audit_capture(other) == audit_capture(tmp_path / "log")
    other.write_bytes(content[: len(content) // 2])
    status, _, err = run_cli("audit", other)
    assert (status, "cut off" in err) == (0, True)
    other.write_bytes(gzip.compress(content[:2000] + b"damage" + content[2006:]))
    status, _, err = run_cli("audit", other)
    assert (status, f"{other} is damaged at offset" in err) == (2, True)
