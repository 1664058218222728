"""Logs with a size cap."""

import shutil

import pytest

from kvstate import CacheConfig, InvalidArgument, KVCacheManager, replay
from kvstate.log import Gap, LogConfig, LogReader, verify_log
from tests.unit.log.support import PLAIN, record, serve, serve_many

CAP = 32 << 10


def segments(folder):
    return sorted(folder.iterdir())


@pytest.mark.parametrize("request_id", [None, "r" * 1000], ids=["short", "long"])
def test_the_cap_holds_and_what_remains_always_replays(tmp_path, request_id):
    log = LogConfig(tmp_path / "log", max_bytes=CAP, flush_interval=10)
    with KVCacheManager(PLAIN, log=log) as cache:
        for number in range(200):
            serve(cache, [number % 3] * 8 + [number] * 9, request_id=request_id)
            if number % 7 == 0:
                assert replay(log.path).snapshot() == cache.snapshot()
                size = sum(path.stat().st_size for path in segments(log.path))
                assert CAP // 2 * (number > 100) < size <= CAP
    reader = LogReader(log.path)
    result = verify_log(reader)
    assert result.ok
    assert result.gaps == [Gap(0, reader.first_event - 1, "their segment was removed")]
    assert result.events == cache.stats().events - reader.first_event
    with pytest.raises(InvalidArgument, match="segment was removed"):
        replay(reader, until=5)


def test_each_segment_is_a_log_by_itself(tmp_path):
    _, snapshots = record(LogConfig(tmp_path / "log", max_bytes=1 << 20, checkpoint_events=80))
    unseen = {snapshot.last_event: snapshot for snapshot in snapshots}
    assert len(segments(tmp_path / "log")) > 3
    for path in segments(tmp_path / "log"):
        reader = LogReader(shutil.copy(path, tmp_path / "alone"))
        assert verify_log(reader).ok
        for number in [number for number in unseen if number <= reader.last_event]:
            assert replay(reader, until=number).snapshot() == unseen.pop(number)
    assert not unseen


def test_a_reader_that_falls_behind_is_told(tmp_path):
    with KVCacheManager(PLAIN, log=LogConfig(tmp_path / "log", max_bytes=CAP)) as cache:
        serve_many(cache, range(20))
        reader, stale = LogReader(tmp_path / "log"), LogReader(tmp_path / "log")
        items = reader.read(follow=True)
        assert next(items)[0].number == 0
        serve_many(cache, range(200))
    (gap,) = (item for item in items if isinstance(item, Gap))
    assert 0 < gap.first_event < gap.last_event == reader.first_event - 1
    assert replay(stale).snapshot() == cache.snapshot()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data, other: data[:-5], "cut short"),
        (lambda data, other: data[:60] + b"?" + data[61:], "checksum"),
        (lambda data, other: b"", "empty"),
        (lambda data, other: other, "another log"),
    ],
)
def test_a_bad_segment_is_damage_and_spares_the_others(tmp_path, spoil, message):
    _, snapshots = record(LogConfig(tmp_path / "log", max_bytes=1 << 20, checkpoint_events=80))
    record(tmp_path / "other", num_steps=1)
    bad = segments(tmp_path / "log")[2]
    num_before = LogReader(bad).first_event
    bad.write_bytes(spoil(bad.read_bytes(), (tmp_path / "other").read_bytes()))
    result = verify_log(tmp_path / "log")
    assert result.damage.path == bad
    assert message in str(result.damage)
    assert result.events >= num_before
    assert replay(tmp_path / "log").snapshot() == snapshots[-1]


def test_a_cap_too_small_for_a_checkpoint_is_reported_once(tmp_path, caplog):
    config = CacheConfig(num_blocks=100, tokens_per_block=100)
    with KVCacheManager(config, log=LogConfig(tmp_path / "log", max_bytes=16 << 10)) as cache:
        for number in range(30):
            serve(cache, [number] * 1000)
        assert replay(tmp_path / "log").snapshot() == cache.snapshot()
        assert len(segments(tmp_path / "log")) == 1
    assert caplog.text.count("exceeds its cap") == 1
