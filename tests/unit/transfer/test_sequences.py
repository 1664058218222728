from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from kvstate import (
    Budget,
    CacheConfig,
    InvalidArgument,
    KVCacheManager,
    Media,
    OutOfBlocks,
    ReuseScope,
    UnreadableInput,
)
from kvstate.transfer import (
    Export,
    Import,
    TransferEnded,
    WrongModel,
    import_sequence,
    load_prefixes,
    save_prefixes,
    sequences,
)
from tests.unit.gpu.support import assert_reads_back, compute, make_cache, run

PROMPT = list(range(1, 31))


def prefilled(cache, tokens=PROMPT, scope=None, **options):
    sequence = cache.admit(tokens, scope, **options)
    compute(cache, sequence)
    cache.commit(sequence)
    return sequence


def exported(tokens=PROMPT, scope=None, *, sampled=(), skip_tokens=0, media=(), **settings):
    cache = make_cache(**settings)
    sequence = prefilled(cache, tokens, scope, media=media)
    cache.extend(sequence, list(sampled))
    with Export(cache, sequence, model="m") as export:
        return export.read(skip_tokens=skip_tokens)


def decode_on(cache, sequence):
    for _ in range(6):
        compute(cache, sequence)
        cache.commit(sequence)
        assert_reads_back(cache, sequence)
        cache.append([sequence], [7])


@pytest.mark.parametrize("windows", [(None,), (None, 6), (5,)])
@pytest.mark.parametrize("known", [0, 10, 30, 36])
def test_an_imported_sequence_continues_whatever_the_receiver_has(windows, known):
    scope, media = ReuseScope("adapter", "tenant"), [Media(2, 7, b"\xff\0image")]
    data = exported(PROMPT, scope, sampled=[31], media=media, windows=windows)
    cache = make_cache(windows=windows, pool_options={"kv_layout": "HND"})
    if known:
        run(cache, range(1, known + 1), scope, media=media)
    sequence = import_sequence(cache, data, model="m", request_id="r")
    assert (sequence.tokens, sequence.num_committed_tokens) == ([*PROMPT, 31], 30)
    assert (sequence.scope, sequence.media, sequence.request_id) == (scope, tuple(media), "r")
    decode_on(cache, sequence)
    cache.release(sequence)
    assert run(cache, sequence.tokens, scope, media=media) == 36
    for length in range(8, 30):  # `run` checks the KV of whatever is reused
        run(cache, [*PROMPT[:length], 99], scope, media=media, store=False)


def receive(cache, data, *, blocks_first):
    if not blocks_first:
        return import_sequence(cache, data, model="m")
    incoming = Import(cache, PROMPT, model="m")
    assert incoming.complete(data)
    return incoming.sequence


@pytest.mark.parametrize("blocks_first", [False, True])
@pytest.mark.parametrize("stable_tables", [False, True])
def test_a_sequence_longer_than_the_windows_pool_is_imported(blocks_first, stable_tables):
    cache = make_cache(5, windows=(5,), host_blocks=4, stable_tables=stable_tables)
    sequence = receive(cache, exported(sampled=[31], windows=(5,)), blocks_first=blocks_first)
    assert (cache.match(PROMPT[:20]), cache.match([*PROMPT, 99])) == (0, 30)
    decode_on(cache, sequence)


@pytest.mark.parametrize("blocks_first", [False, True])
def test_an_import_does_not_vouch_for_a_step_that_is_only_scheduled(blocks_first):
    cache = make_cache(32)
    leader = cache.admit(PROMPT)
    cache.schedule(leader)
    sequence = receive(cache, exported(sampled=[31]), blocks_first=blocks_first)
    assert cache.retract(leader) == []
    assert cache.match(PROMPT) == 0
    decode_on(cache, sequence)
    assert run(cache, [*PROMPT, 99]) == 30


def test_kv_that_depends_on_later_tokens_is_refused(tmp_path):
    cache, data = make_cache(kv_lookahead=1), exported()
    sequence = cache.admit(PROMPT)
    for call in (
        lambda: Export(cache, sequence, model="m"),
        lambda: Import(cache, PROMPT, model="m"),
        lambda: import_sequence(cache, data, model="m"),
        lambda: save_prefixes(cache, tmp_path / "saved", model="m"),
        lambda: load_prefixes(cache, tmp_path / "saved", model="m"),
    ):
        with pytest.raises(InvalidArgument, match="kv_lookahead"):
            call()


def test_only_committed_kv_travels_and_no_earlier_owners():
    cache = make_cache(2)
    run(cache, range(50, 58), ReuseScope(salt="another tenant"))
    sequence = cache.admit(PROMPT[:7])
    compute(cache, sequence)
    cache.commit(sequence, 5)
    with Export(cache, sequence, model="m") as export:
        data = export.read()
    assert not safetensors.torch.load(data)["kv.0"][sequence.block_ids[1], :, :, 1:].any()
    receiver = make_cache()
    imported = import_sequence(receiver, data, model="m")
    assert (imported.num_tokens, imported.num_committed_tokens) == (7, 5)
    decode_on(receiver, imported)


def test_a_sequence_with_nothing_committed_travels_as_tokens():
    cache = make_cache()
    with Export(cache, cache.admit(PROMPT), model="m") as export:
        imported = import_sequence(make_cache(), export.read(), model="m")
    assert (imported.tokens, imported.num_committed_tokens) == (PROMPT, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_kv_arrives_bit_for_bit(dtype):
    sender, receiver = (make_cache(pool_options={"dtype": dtype}) for _ in range(2))
    original = prefilled(sender, PROMPT[:8])
    with Export(sender, original, model="m") as export:
        imported = import_sequence(receiver, export.read(), model="m")
    sent, received = sender.pool.read_blocks([0, 1]), receiver.pool.read_blocks(imported.block_ids)
    assert sent.view(torch.uint8).any()
    assert torch.equal(sent.view(torch.uint8), received.view(torch.uint8))


def test_an_export_survives_decoding_abort_clear_and_a_flood():
    cache = make_cache(12)
    sequence = prefilled(cache)
    with Export(cache, sequence, model="m") as export, ThreadPoolExecutor(1) as sender:
        meanwhile = sender.submit(export.read)
        decode_on(cache, sequence)
        cache.release(sequence)
        cache.clear()
        for token in range(100, 110):
            run(cache, [token] * 16)
        data = export.read()
    assert cache.num_available_blocks == 12
    for sent in (data, meanwhile.result()):
        receiver = make_cache()
        imported = import_sequence(receiver, sent, model="m")
        assert imported.num_committed_tokens == 30
        assert_reads_back(receiver, imported)


@pytest.mark.parametrize("when", ["before", "during", "cache closed"])
def test_an_export_that_was_given_up_yields_no_data(when, monkeypatch):
    cache = make_cache()
    export = Export(cache, prefilled(cache), model="m")
    if when == "during":
        collect = sequences.collect
        monkeypatch.setattr(sequences, "collect", lambda *a: (export.close(), collect(*a))[1])
    else:
        (export if when == "before" else cache).close()
    with pytest.raises(TransferEnded):
        export.read()
    export.close()


def test_abort_while_a_transfer_is_writing():
    cache = make_cache(4)
    incoming = Import(cache, PROMPT[:8], model="m")
    cache.release(incoming.sequence)
    with pytest.raises(OutOfBlocks) as refusal:
        cache.admit(list(range(21, 33)))
    assert refusal.value.available == 2
    assert incoming.complete(exported(PROMPT[:8])) is False
    assert cache.num_cached_blocks == 0
    cache.admit(list(range(21, 33)))


def test_a_late_completion_harms_nobody():
    cache = make_cache(4)
    incoming = Import(cache, PROMPT[:8], model="m")
    incoming.close()
    cache.release(incoming.sequence)
    successor = prefilled(cache, list(range(40, 56)))
    before = cache.snapshot()
    assert incoming.complete(exported(PROMPT[:8])) is False
    assert cache.snapshot() == before
    assert_reads_back(cache, successor)


def test_after_giving_up_the_receiver_computes_the_prompt_itself():
    cache = make_cache()
    with Import(cache, PROMPT, model="m") as incoming:
        pass
    assert incoming.complete(exported()) is False
    assert incoming.sequence.num_committed_tokens == 0
    decode_on(cache, incoming.sequence)


@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_an_import_takes_only_what_it_lacks_and_completes_once(windows):
    cache = make_cache(windows=windows)
    run(cache, PROMPT[:18])
    incoming = Import(cache, PROMPT, model="m")
    data = exported(sampled=[31], skip_tokens=incoming.sequence.num_reused_tokens, windows=windows)
    assert len(data) < len(exported(sampled=[31], windows=windows))
    assert (incoming.complete(data), incoming.complete(data)) == (True, False)
    assert incoming.hold.is_released
    assert incoming.sequence.tokens == [*PROMPT, 31]
    decode_on(cache, incoming.sequence)
    for length in range(19, 31):
        run(cache, [*PROMPT[:length], 99], store=False)


def test_wrong_data_leaves_an_import_open():
    cache = make_cache()
    incoming = Import(cache, PROMPT, model="m")
    for data, message in [
        (exported([9] * 30), "not this import's"),
        (exported(PROMPT, ReuseScope(salt="x")), "not this import's"),
        (exported(media=[Media(0, 2, b"x")]), "not this import's"),
        (exported(skip_tokens=8), "leaves out KV"),
        (exported()[:-1], "damaged"),
    ]:
        with pytest.raises(UnreadableInput, match=message):
            incoming.complete(data)
    assert incoming.complete(exported())
    assert_reads_back(cache, incoming.sequence, 30)


@pytest.mark.parametrize("reserve", [None, Budget(max_new_tokens=1)])
def test_a_sampled_token_that_needs_a_block_of_a_full_pool(reserve):
    cache, data = make_cache(4), exported(PROMPT[:8], sampled=[5])
    incoming = Import(cache, PROMPT[:8], model="m", reserve=reserve)
    other = cache.admit([9] * cache.available_tokens())
    if reserve is None:
        with pytest.raises(OutOfBlocks):
            incoming.complete(data)
        assert not incoming.hold.is_released
        cache.release(other)
    assert incoming.complete(data)
    assert_reads_back(cache, incoming.sequence, 8)


def test_an_import_that_cannot_take_the_sampled_token_yet_keeps_its_hold():
    cache, data = make_cache(), exported(PROMPT[:8], sampled=[5])
    incoming = Import(cache, PROMPT[:8], model="m")
    cache.grow([incoming.sequence])
    with pytest.raises(InvalidArgument, match="unnamed"):
        incoming.complete(data)
    assert not incoming.hold.is_released


def test_a_chunk_that_ends_before_its_media_is_not_exported():
    cache = make_cache()
    sequence = prefilled(cache, media=[Media(2, 20, b"image")], chunk_tokens=8)
    with pytest.raises(InvalidArgument, match="extend it first"):
        Export(cache, sequence, model="m")
    cache.extend(sequence, PROMPT[8:20])
    data = Export(cache, sequence, model="m").read()
    assert import_sequence(make_cache(), data, model="m").num_committed_tokens == 8


def test_a_refused_import_changes_nothing():
    cache = make_cache(8)
    prefilled(cache, [99])
    before, short = cache.snapshot(), PROMPT[:9]
    for error, message, data in [
        (OutOfBlocks, "needs 8 blocks", exported()),
        (UnreadableInput, "leaves out KV", exported(short, skip_tokens=4)),
        (UnreadableInput, "not in safetensors format", b""),
        (WrongModel, "tokens_per_block is 8", exported(short, tokens_per_block=8)),
        (InvalidArgument, "expected the bytes", "text"),
    ]:
        with pytest.raises(error, match=message):
            import_sequence(cache, data, model="m")
    with pytest.raises(WrongModel, match="its model is 'm', but this cache's is 'other'"):
        import_sequence(cache, exported(short), model="other")
    assert cache.snapshot() == before
    with pytest.raises(InvalidArgument, match="make it with pool="):
        import_sequence(KVCacheManager(CacheConfig(num_blocks=1)), b"", model="m")


def test_a_write_that_fails_leaves_nothing_held_or_cached(monkeypatch):
    data, cache = exported(), make_cache()

    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(cache.pool, "write_blocks", fail)
    with pytest.raises(MemoryError):
        import_sequence(cache, data, model="m")
    assert (cache.num_available_blocks, cache.num_cached_blocks) == (16, 0)
