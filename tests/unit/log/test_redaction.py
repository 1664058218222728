from array import array

import numpy as np
import pytest

from kvstate import CacheConfig, KVCacheManager, Media, ReuseScope, replay
from kvstate.log import LogConfig, LogReader, verify_log
from kvstate.log.writing.cipher import TokenCipher
from kvstate.model import Admitted, unpack_tokens
from tests.hybrid_traffic import ARENA, NEW_KINDS, traffic
from tests.unit.log.support import RICH, record, serve


def shape(snapshot):
    """All but tokens, salts and digests, and the order that they give the runs."""
    names = []
    for run in snapshot.runs:
        above = None if run.parent is None else names[run.parent]
        facts = run.group, run.scope.lora, run.start, len(run.tokens), run.blocks, len(run.media)
        names.append(repr((above, facts, run.tier, run.priority, run.duration)))
    return sorted(names), [(view.id, view.request, view.tables) for view in snapshot.sequences]


def prompts_in(path, prompts, scopes=None):
    config = CacheConfig(num_blocks=2000, tokens_per_block=4)
    with KVCacheManager(config, log=LogConfig(path, redact=True)) as cache:
        for prompt, scope in zip(prompts, scopes or [ReuseScope()] * len(prompts)):
            cache.admit(prompt, scope)
    return [unpack_tokens(e.tokens) for e in LogReader(path).events() if isinstance(e, Admitted)]


@pytest.mark.parametrize("redact", [False, True])
def test_only_a_plain_log_has_tokens_salts_and_digests(tmp_path, redact):
    token, scope, media = 0x11223344, ReuseScope("lora", "secret-salt"), [Media(2, 3, b"picture")]
    with KVCacheManager(
        RICH, log=LogConfig(tmp_path / "log", redact=redact, checkpoint_events=9)
    ) as cache:
        for number in range(8):
            twin = cache.admit(prompt := [token] * 3 + [number] + [token] * 5, scope, media=media)
            serve(cache, prompt, scope=scope, media=media)
            cache.commit(twin)
            cache.release(twin)
    kinds = {event.kind for event in LogReader(tmp_path / "log").events()}
    assert kinds >= {"Admitted", "Stored", "Deduplicated", "Moved"}
    for secret in (b"secret-salt", b"picture", array("i", [token]).tobytes()):
        assert (secret in (tmp_path / "log").read_bytes()) != redact


@pytest.mark.parametrize("seed", range(4))
def test_a_redacted_log_has_the_same_shape(tmp_path, seed):
    log = LogConfig(tmp_path / "log", redact=True, checkpoint_events=200 if seed % 2 else None)
    events, snapshots = record(log, seed=seed, num_steps=120)
    reader = LogReader(log.path)
    result = verify_log(reader)
    assert (reader.header.redacted, result.ok, result.events) == (True, True, len(events) + 1)
    for snapshot in snapshots[::40]:
        assert shape(replay(reader, until=snapshot.last_event).snapshot()) == shape(snapshot)


@pytest.mark.parametrize("checkpoint_events", [None, 200])
def test_states_and_relocated_blocks_keep_their_pseudonyms(tmp_path, checkpoint_events):
    log = LogConfig(tmp_path / "log", redact=True, checkpoint_events=checkpoint_events)
    with KVCacheManager(ARENA, log=log) as cache:
        list(traffic(cache, 0, 200))
        snapshot = cache.snapshot()
    reader = LogReader(log.path)
    assert {event.kind for event in reader.events()} >= NEW_KINDS
    assert verify_log(reader).ok
    assert shape(replay(reader, until=snapshot.last_event).snapshot()) == shape(snapshot)
    assert not any(secret in log.path.read_bytes() for secret in (b"secret-salt", b"picture"))


def test_pseudonyms_share_exactly_the_prefix_that_prompts_do(tmp_path):
    base = list(range(20))
    prompts = [base, *([*base[:index], 99, *base[index + 1 :]] for index in range(20))]
    first, *others = prompts_in(tmp_path / "log", prompts)
    for index, other in enumerate(others):
        assert first[:index] == other[:index]
        assert not set(first[index:]) & set(other)


def test_equal_scopes_have_equal_pseudonyms_whatever_their_kind_of_string(tmp_path):
    scopes = [ReuseScope("a", "b"), ReuseScope(np.str_("a"), np.str_("b"))]
    first, second = prompts_in(tmp_path / "log", [[1, 2, 3]] * 2, scopes)
    assert first == second


def test_pseudonyms_cannot_be_counted_or_linked_across_scopes_and_logs(tmp_path):
    scopes = [ReuseScope(), ReuseScope(salt="a")]
    prompts = prompts_in(tmp_path / "one", [[7] * 200] * 2, scopes)
    prompts += prompts_in(tmp_path / "two", [[7] * 200])
    assert len({token for prompt in prompts for token in prompt}) >= 599


def test_tokens_after_one_prefix_never_collide():
    tokens = np.random.default_rng(0).choice(1 << 31, 500_000, replace=False).astype(np.uint32)
    pseudonyms = np.sort(TokenCipher().permute(tokens, np.full(len(tokens), 7, np.uint64)))
    assert np.diff(pseudonyms).all()
    assert pseudonyms[-1] < 1 << 31


def test_tokens_that_differ_in_one_bit_have_unrelated_pseudonyms():
    cipher, tweaks = TokenCipher(), np.arange(4000, dtype=np.uint64)
    base = cipher.permute(np.zeros(4000, np.uint32), tweaks)
    for bit in (0, 15, 16, 30):
        flips = base ^ cipher.permute(np.full(4000, 1 << bit, np.uint32), tweaks)
        assert all(0.44 < (flips >> place & 1).mean() < 0.56 for place in range(31))
