"""What keeps KV right when a step repeats tokens, is stale, or follows an engine's sleep."""

import pytest
import torch

from kvstate import InvalidArgument
from kvstate.gpu import BatchTables, paged_attention
from tests.unit.gpu.support import as_on_an_accelerator, assert_reads_back, compute, make_cache, run

PROMPT = list(range(22))


def forward(cache, batch, noise=0.0):
    """Three layers, each of whose KV depends on the one before. `noise` spoils the KV alone."""
    x = (batch.positions[:, None, None] + torch.arange(6).view(2, 3)).sin()
    for layer in range(3):
        x = x + paged_attention(cache.pool, layer, x, batch, keys=x + noise, values=x + noise)
    return x


def serve(cache, tables):
    sequence = cache.admit(PROMPT)
    output = forward(cache, tables.update([sequence]))
    cache.commit(sequence)
    return sequence, output


@pytest.mark.parametrize("who", ["the first", "its fork", "a hit", "a decoder"])
def test_a_step_that_repeats_committed_tokens_reads_their_kv_and_leaves_it(who):
    cache = make_cache(32)
    tables = BatchTables(cache, max_sequences=1)
    sequence, cold = serve(cache, tables)
    if who == "its fork":
        sequence = cache.fork(sequence)
    elif who == "a hit":
        sequence = cache.admit(PROMPT)
    for _ in range(3 if who == "a decoder" else 0):
        forward(cache, tables.decode([sequence], cache.append([sequence], [7])))
        cache.commit(sequence)
    count = sequence.num_committed_tokens
    before = cache.pool.read_blocks(range(32))
    again = forward(cache, tables.update([sequence], starts=[0], ends=[count]), noise=1.0)
    torch.testing.assert_close(again[:22], cold[:count])
    assert torch.equal(cache.pool.read_blocks(range(32)), before)


def test_a_step_that_was_committed_before_it_ran_is_still_written():
    expected = serve(cache := make_cache(), BatchTables(cache, max_sequences=1))[1]
    cache = make_cache()
    tables, sequence = BatchTables(cache, max_sequences=1), cache.admit(PROMPT)
    for start, end in [(0, 9), (9, 22)]:
        cache.commit(sequence, end)
        tables.update([sequence], starts=[start], ends=[end])
        output = forward(cache, tables.update([sequence], starts=[start], ends=[end]))
        torch.testing.assert_close(output, expected[start:end])


def test_a_step_may_go_back_only_as_far_as_its_windows_are_held():
    cache = make_cache(32, windows=(None, 7))
    tables = BatchTables(cache, max_sequences=1)
    first, cold = serve(cache, tables)
    cache.release(first)
    sequence = cache.admit(PROMPT)
    assert (sequence.block_table(1) < 0).sum() == 3  # token 18 reads from token 12, in block 3
    batch = tables.update([sequence], starts=[18])
    for start in (0, 17):
        with pytest.raises(InvalidArgument, match=f"token {start} again.*window in group 1"):
            tables.update([sequence], starts=[start])
    torch.testing.assert_close(forward(cache, batch), cold[18:])


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_decoding_after_a_commit_that_moved_the_window_is_refused(earlier_steps):
    cache = make_cache(windows=(5,))
    tables, running = BatchTables(cache, max_sequences=1), [cache.admit([1] * (7 - earlier_steps))]
    for _ in range(earlier_steps):
        tables.decode(running, cache.append(running, [1]))
    slots = cache.append(running, [1])
    cache.commit_all(running)
    with pytest.raises(InvalidArgument, match="token 7 again"):
        tables.decode(running, slots)


@pytest.mark.parametrize("change", ["truncate", "copy on write", "duplicate", "window"])
def test_a_batch_whose_sequence_gave_up_a_block_is_refused(change):
    cache = make_cache(32, windows=(5 if change == "window" else None,))
    tables = BatchTables(cache, max_sequences=1)
    sequence, twin = cache.admit(PROMPT), cache.admit(PROMPT)
    batch = tables.update([sequence])
    cache.commit(twin, 22 if change == "duplicate" else 0)
    assert batch.is_valid
    if change == "truncate":
        cache.truncate(sequence, 3)
    elif change == "copy on write":
        cache.fork(sequence)
        cache.append([sequence], [1])
    else:
        cache.commit(sequence)
    with pytest.raises(InvalidArgument, match="given other blocks since"):
        forward(cache, batch)


@pytest.mark.parametrize("by_way_of_the_host", [False, True])
def test_writing_a_whole_prompt_after_a_hit_leaves_the_cached_blocks(by_way_of_the_host):
    cache = make_cache(4, host_blocks=8)
    run(cache, range(12))
    if by_way_of_the_host:
        run(cache, [50] * 16)
    sequence, wrong = cache.admit(range(14)), torch.full((14, 2, 3), -1.0)
    cache.pool.write(0, sequence.slots(0), wrong, wrong)
    assert_reads_back(cache, sequence, 12)
    assert torch.equal(cache.pool.gather(0, sequence.block_table(), 14)[0][12:], wrong[12:])


@pytest.mark.parametrize("layer_major", [False, True])
@pytest.mark.parametrize("before", ["nothing", "cached", "empty again", "running"])
def test_after_clear_no_kernel_can_reach_what_a_sleep_left_in_memory(
    before, layer_major, monkeypatch
):
    """A kernel loads whole blocks and only then masks, so all that a table names must be finite."""
    if before == "cached":
        as_on_an_accelerator(monkeypatch)
    cache = make_cache(windows=(None, 5), pool_options={"layer_major": layer_major})
    tables = BatchTables(cache, max_sequences=3, max_length=32)
    if before != "nothing":
        run(cache, [9] * 60, store=before != "empty again")
    if before == "running":
        cache.admit([8])
    cache.clear()
    for layer in range(3):
        cache.pool.layer(layer).fill_(torch.nan)
    running = [cache.admit(range(14)), cache.admit([21, 22])]
    for sequence in running:
        compute(cache, sequence)
    cache.commit_all(running)
    running.append(cache.fork(running[1]))
    batch = tables.decode(running, cache.append(running, [1, 2, 3]))
    for layer, group in enumerate(cache.pool.shape.layer_groups):
        assert cache.pool.layer(layer)[batch.block_table[group]].isfinite().all()
    for sequence in running:
        assert_reads_back(cache, sequence)


def test_sequences_that_run_through_a_clear_keep_their_kv():
    cache = make_cache()
    sequence = cache.admit(range(6))
    compute(cache, sequence)
    cache.clear()
    cache.extend(sequence, range(5))
    assert_reads_back(cache, sequence, 6)
