import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from kvstate import CacheClosed, InvalidArgument, Media, ReuseScope, UnreadableInput
from kvstate.transfer import (
    Export,
    Prefix,
    SaveFailed,
    WrongModel,
    import_sequence,
    load_prefixes,
    save_prefixes,
)
from kvstate.transfer.files import read_file, write_file
from kvstate.transfer.format import Identity, pack
from tests.helpers import keep
from tests.unit.gpu.support import compute, make_cache, run

FIXTURE = Path(__file__).parents[2] / "fixtures" / "prefixes-format-1.safetensors"
PROMPT = list(range(1, 15))
SCOPE, IMAGE = ReuseScope("adapter", "sält"), (Media(5, 11, b"\xff\0image"),)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prefixes.safetensors"


@pytest.fixture
def saved(path):
    cache = make_cache()
    run(cache, PROMPT)
    save_prefixes(cache, path, model="m")
    return path


def reused(cache, tokens, scope=None, media=()):
    """How many of the tokens are cached, with their KV checked."""
    return run(cache, [*tokens, 99], scope, media=media, store=False)


def test_a_prefix_longer_than_the_windows_pool_is_loaded(path):
    prompt, large = list(range(1, 41)), make_cache(windows=(5,))
    run(large, prompt)
    save_prefixes(large, path, model="m")
    small = make_cache(5, windows=(5,))
    assert load_prefixes(small, path, model="m") == [Prefix(prompt, ReuseScope())]
    assert reused(small, prompt) == 40


def test_scheduled_blocks_are_neither_saved_nor_taken_for_loaded(path):
    cache = make_cache(32)
    run(cache, PROMPT[:8])
    for ending in ([], [7] * 4):
        cache.schedule(cache.admit([*PROMPT[:8], *ending, *PROMPT[8:]]))
    assert cache.match(PROMPT) == 12
    assert save_prefixes(cache, path, model="m") == [8]
    assert save_prefixes(cache, path, [PROMPT], model="m") == [8]
    cache = make_cache()
    cache.schedule(leader := cache.admit(PROMPT))
    assert load_prefixes(cache, path, model="m") == []
    cache.release(leader)
    assert cache.match(PROMPT) == 0


def assert_refused(path, message, error=UnreadableInput, **settings):
    cache = make_cache(**settings)
    run(cache, [7] * 6)
    before, kv = cache.snapshot(), cache.pool.read_blocks(range(16))
    with pytest.raises(error, match=message):
        load_prefixes(cache, path, model="m")
    assert cache.snapshot() == before
    assert torch.equal(cache.pool.read_blocks(range(16)), kv)


def test_chosen_prefixes_return_with_their_scope_and_media(path):
    cache = make_cache(32)
    for arguments in [(PROMPT,), ([*PROMPT[:8], 50, 51],), ([70] * 9,), ([80] * 9,)]:
        run(cache, *arguments)
    run(cache, PROMPT, SCOPE, media=IMAGE)
    pin = cache.pin([70] * 9)
    before = cache.snapshot()
    chosen = [[*PROMPT, 15], np.array([*PROMPT[:8], 50]), Prefix(PROMPT, SCOPE, IMAGE), pin, [60]]
    assert save_prefixes(cache, path, chosen, model="m") == [14, 9, 14, 9, 0]
    assert cache.snapshot() == before
    assert len(safetensors.torch.load_file(path)["kv.0"]) == 4 + 1 + 4 + 3

    restarted = make_cache(32, pool_options={"kv_layout": "HND"})
    loaded = load_prefixes(restarted, path, model="m")
    assert restarted.stats().requests == 0
    before = restarted.snapshot()
    assert load_prefixes(restarted, path, model="m") == loaded
    assert restarted.snapshot() == before
    assert loaded[2] == Prefix(PROMPT, SCOPE, IMAGE)
    assert [reused(restarted, *prefix) for prefix in loaded] == [14, 9, 14, 9]
    assert reused(restarted, [80] * 9) == reused(restarted, PROMPT, ReuseScope("adapter")) == 0
    assert reused(restarted, PROMPT, SCOPE, [Media(5, 11, b"other")]) == 4


def test_prefixes_that_part_inside_their_last_block_all_return(path):
    cache, prompts = make_cache(), [[1, 2, 3, 4, 5, last] for last in (6, 7, 8)]
    for prompt in prompts:
        run(cache, prompt)
        cache.pin(prompt)
    save_prefixes(cache, path, cache.pins, model="m")
    assert [prefix.tokens for prefix in load_prefixes(make_cache(), path, model="m")] == prompts


def test_host_blocks_are_saved_where_they_lie(path):
    cache = make_cache(4, host_blocks=8)
    run(cache, PROMPT)
    run(cache, [50] * 12)
    before = cache.snapshot()
    assert cache.stats().offloaded_blocks == 3
    assert save_prefixes(cache, path, [PROMPT], model="m") == [14]
    assert cache.snapshot() == before
    restarted = make_cache()
    load_prefixes(restarted, path, model="m")
    assert reused(restarted, PROMPT) == 14


def test_a_prefix_that_ends_inside_an_image(path):
    cache = make_cache(4)
    run(cache, PROMPT, media=IMAGE)
    run(cache, [50] * 8)
    assert sorted(save_prefixes(cache, path, model="m")) == [8, 8]
    restarted = make_cache()
    load_prefixes(restarted, path, model="m")
    assert reused(restarted, PROMPT, None, IMAGE) == 8


def test_a_pin_whose_window_has_lost_its_head(path):
    cache = make_cache(16, windows=(None, 5))
    prompt = list(range(1, 27))
    run(cache, prompt)
    pin = cache.pin(prompt)
    for token in range(50, 60):
        run(cache, [token] * 20)
    assert cache.match(prompt[:18]) == 0
    assert save_prefixes(cache, path, [pin], model="m") == [26]
    restarted = make_cache(16, windows=(None, 5), host_blocks=8)
    load_prefixes(restarted, path, model="m")
    assert [reused(restarted, prompt[:length]) for length in (4, 12, 20, 26)] == [0, 0, 0, 26]


@pytest.mark.parametrize("seed", range(12))
def test_a_whole_cache_returns_and_a_small_pool_takes_what_fits(path, seed):
    rng = random.Random(seed)
    settings = {
        "windows": [(None,), (None, 5), (3,), (4, 7)][seed % 4],
        "tokens_per_block": rng.randint(2, 4),
        "partial_reuse": seed % 3 > 0,
        "host_blocks": rng.choice([0, 6]),
        "pool_options": {"num_layers": 2},
    }
    prefixes = [
        Prefix(
            rng.choices([0, 0, 1], k=rng.randint(6, 15)),
            rng.choice([None, None, SCOPE]),
            rng.choice([(), (), (Media(3, 6, rng.choice([b"a", b"b"])),)]),
        )
        for _ in range(14)
    ]
    cache = make_cache(18, **settings)
    for tokens, scope, media in prefixes:
        run(cache, tokens, scope, media=media)
    save_prefixes(cache, path, model="m")
    ample, small = make_cache(128, **settings), make_cache(9, **settings)
    for restarted in (ample, small):
        load_prefixes(restarted, path, model="m")
        assert restarted.num_cached_blocks
        assert not restarted.snapshot().sequences
    before, after = (
        [each.match([*tokens, 99], scope, media=media) for tokens, scope, media in prefixes]
        for each in (cache, ample)
    )
    assert after == before
    for prefix in prefixes:
        reused(ample, *prefix)
        reused(small, *prefix)


def test_a_prefix_longer_than_the_pool_is_cut_with_a_warning(saved, caplog):
    cache = make_cache(2)
    assert load_prefixes(cache, saved, model="m") == [Prefix(PROMPT[:8], ReuseScope())]
    assert "did not fit" in caplog.text


def test_an_empty_cache_saves_and_loads(path):
    assert save_prefixes(make_cache(), path, model="m") == []
    assert load_prefixes(make_cache(), path, model="m") == []


def test_format_1_stays_readable():
    cache = make_cache(windows=(None, 6), pool_options={"dtype": torch.float16})
    loaded = load_prefixes(cache, FIXTURE, model="fixture")
    assert loaded == [Prefix(PROMPT[:6], ReuseScope()), Prefix(PROMPT, SCOPE, IMAGE)]
    assert [reused(cache, *prefix) for prefix in loaded] == [6, 14]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pool_options": {"dtype": torch.float16}}, "dtype is 'float32', but.*'float16'"),
        ({"pool_options": {"num_layers": 2}}, "num_layers is 3, but this cache's is 2"),
        ({"pool_options": {"num_kv_heads": 3, "head_dim": 2}}, "num_kv_heads is 2"),
        ({"pool_options": {"head_dim": 4}}, "head_dim is 3"),
        ({"tokens_per_block": 8}, "tokens_per_block is 4"),
        ({"windows": (9,)}, "windows"),
    ],
)
def test_a_file_of_another_shape_is_refused(saved, settings, message):
    assert_refused(saved, f"prefixes.safetensors.*{message}", WrongModel, **settings)


def test_a_file_of_another_model_or_other_fp8_scales_is_refused(path):
    options = {"dtype": torch.float8_e4m3fn}
    save_prefixes(make_cache(pool_options=options), path, model="m")
    scaled = make_cache(pool_options=options | {"scales": [(2, 2)] * 3})
    with pytest.raises(WrongModel, match="scales"):
        load_prefixes(scaled, path, model="m")
    save_prefixes(make_cache(), path, model="n")
    assert_refused(path, "model is 'n'", WrongModel)


def test_a_change_to_any_byte_or_a_cut_is_refused(path):
    small = {"pool_options": {"num_layers": 1, "num_kv_heads": 1, "head_dim": 2}}
    source, cache = make_cache(**small), make_cache(**small)
    run(source, PROMPT[:6])
    save_prefixes(source, path, model="m")
    intact, before = path.read_bytes(), cache.snapshot()
    for at, byte in enumerate(intact):
        flipped = intact[:at] + bytes([byte ^ (1 << at % 8)]) + intact[at + 1 :]
        for damaged in [flipped] if at % 16 else [flipped, intact[:at]]:
            path.write_bytes(damaged)
            with pytest.raises(UnreadableInput) as refusal:
                load_prefixes(cache, path, model="m")
            assert not isinstance(refusal.value, WrongModel)
    assert cache.snapshot() == before


def test_a_newer_format_is_refused_by_name(saved):
    saved.write_bytes(saved.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    assert_refused(saved, "format version 2, and this kvstate reads up to 1; upgrade")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": (np.array([0, 1, 2, 4], np.int32),)}, "'table.0' has a value out of range"),
        ({"tables": (np.array([0, -1, 2, 3], np.int32),)}, "lacks some of its blocks"),
        ({"tables": (np.array([0], np.int32),)}, "'table.0' is not as its manifest says"),
        ({"tokens": np.full(14, -3, np.int32)}, "'tokens' has a value out of range"),
        ({"num_written": 15}, "more tokens than it has"),
        ({"media": (Media(3, 99, b"x"),)}, "media range ends at 99"),
    ],
)
def test_nonsense_with_right_checksums_is_refused_before_any_prefix_loads(saved, change, message):
    identity = Identity.of(make_cache().pool, "m")
    contents = read_file(saved, identity)
    contents.entries.append(contents.entries[0]._replace(**change))
    write_file(saved, *pack("prefixes", identity, contents))
    assert_refused(saved, message)


def test_other_files_are_neither_loaded_nor_overwritten(tmp_path, saved):
    weights, notes, sent = (tmp_path / name for name in ("model.safetensors", "notes", "sent"))
    safetensors.torch.save_file({"weight": torch.ones(2)}, weights)
    notes.write_text("not KV, and longer than a header's length")
    os.mkfifo(tmp_path / "pipe")
    cache = make_cache()
    for other, message in [
        (weights, "kvstate did not write it"),
        (notes, "not in safetensors format"),
        (tmp_path, "not a regular file"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path / "missing" / "file", "No such file"),
    ]:
        assert_refused(other, message)
        with pytest.raises(SaveFailed, match=message):
            save_prefixes(cache, other, model="m")
    assert safetensors.torch.load_file(weights).keys() == {"weight"}
    sent.write_bytes(Export(cache, cache.admit([1]), model="m").read())
    assert_refused(sent, "give it to import_sequence")
    with pytest.raises(UnreadableInput, match="give its path to load_prefixes"):
        import_sequence(cache, saved.read_bytes(), model="m")


def test_a_save_is_private_and_all_or_nothing(saved, monkeypatch):
    intact, cache = saved.read_bytes(), make_cache()
    assert saved.stat().st_mode & 0o777 == 0o600

    def run_out_of_space(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", run_out_of_space)
        with pytest.raises(SaveFailed, match="was not written: No space left"):
            save_prefixes(cache, saved, model="m")
    with pytest.raises(InvalidArgument, match="tokens must be"):
        save_prefixes(cache, saved, PROMPT, model="m")
    with pytest.raises(InvalidArgument, match="model must be a string"):
        save_prefixes(cache, saved, model="")
    cache.close()
    with pytest.raises(CacheClosed):
        save_prefixes(cache, saved, model="m")
    assert saved.read_bytes() == intact
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_through_a_link_replaces_its_target(saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    save_prefixes(make_cache(), link, model="m")
    assert link.is_symlink()
    assert load_prefixes(make_cache(), saved, model="m") == []


def priorities(cache):
    return sorted((r.group, r.start, r.priority, r.duration or 0) for r in cache.snapshot().runs)


@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_pins_and_priorities_are_kept(path, windows):
    cache = make_cache(32, windows=windows)
    run(cache, PROMPT, SCOPE, media=IMAGE, retention=keep(80, 3600, end=8))
    run(cache, range(50, 60), retention=keep(5))
    cache.pin(PROMPT[:12], SCOPE, media=IMAGE, name="system", duration=3600)
    cache.pin(range(50, 60))
    save_prefixes(cache, path, model="m")
    restarted = make_cache(32, windows=windows)
    assert len(load_prefixes(restarted, path, model="m")) == 2
    assert [(p.name, p.tokens, p.scope) for p in restarted.pins] == [
        (p.name, p.tokens, p.scope) for p in cache.pins
    ]
    assert restarted.pins[0].expires_at - time.monotonic() == pytest.approx(3600, abs=300)
    assert restarted.pins[1].expires_at is None
    assert priorities(restarted) == priorities(cache)

    save_prefixes(cache, path, [range(50, 60)], model="m")
    load_prefixes(restarted := make_cache(32, windows=windows), path, model="m", retention=keep(9))
    assert [pin.tokens for pin in restarted.pins] == [list(range(50, 60))]
    assert {priority for _, _, priority, _ in priorities(restarted)} == {9}


def test_a_restored_pin_yields_to_the_callers_own_or_is_left_out_if_too_large(path, caplog):
    cache, prompts = make_cache(32), [PROMPT, list(range(50, 60))]
    cache.pin_prompts(prompts, lambda sequence: compute(cache, sequence), names=["a", "b"])
    save_prefixes(cache, path, cache.pins, model="m")
    first, second = load_prefixes(cache := make_cache(32), path, model="m")
    own = [cache.pin(first.tokens), cache.pin(second.tokens[:8], name="b")]
    assert list(cache.pins) == own
    with pytest.raises(InvalidArgument, match="named 'b' already"):
        cache.pin(second.tokens, name="b")
    load_prefixes(cache := make_cache(8), path, model="m")
    assert [pin.name for pin in cache.pins] == ["a"]
    assert "a saved pin was not restored" in caplog.text
