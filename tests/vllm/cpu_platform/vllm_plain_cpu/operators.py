"""The operators of `torch.ops._C` that lay out a batch and sample from it, under vLLM's names.

`starts` holds each request's first token in the batch, and then the batch's length. `owners` holds
each request's row in the runner's per-request tables.
"""

import torch

OPERATORS = {"init_cpu_memory_env": lambda nodes: None}


def operator(function):
    OPERATORS[function.__name__] = function
    return function


def each_token(starts, owners):
    """For each token of the batch: its request's row, and its place among that request's tokens."""
    counts = starts[: len(owners) + 1].diff().long()
    firsts = starts[: len(owners)].repeat_interleave(counts)
    return owners.long().repeat_interleave(counts), torch.arange(len(firsts)) - firsts


def slots_of(tables, rows, positions, size):
    return tables[rows, positions // size].long() * size + positions % size


def draw(logits):
    return torch.distributions.Categorical(logits=logits).sample()


# vLLM 0.33's runner.


@operator
def compute_slot_mapping_kernel_impl(starts, positions, tables, out, size):
    rows, _ = each_token(starts, torch.arange(len(starts) - 1))
    out[: len(rows)] = slots_of(tables, rows, positions[: len(rows)], size)


@operator
def greedy_argmax(logits):
    return logits.argmax(-1)


@operator
def fused_gumbel_argmax(logits, seeds):
    return draw(logits)


@operator
def rejection_greedy_sample_kernel_impl(out, ends, drafts, best, bonus, is_greedy, longest):
    assert is_greedy is None, "drafts are judged only at temperature 0"
    ends = ends.tolist()
    for row, (start, end) in enumerate(zip([0, *ends], ends)):
        accepted = (drafts[start:end] == best[start:end]).cumprod(0).sum()
        out[row, : accepted + 1] = torch.cat([best[start:end], bonus[row]])[: accepted + 1]


@operator
def eagle_prepare_next_token_padded_kernel_impl(sampled, discard, backup, out, counts, *sizes):
    vocabulary, _, n = sizes
    counts[:n] = ((sampled >= 0) & (sampled < vocabulary)).sum(1) * ~discard[:n]
    out[:n] = torch.where(counts[:n] > 0, sampled[torch.arange(n), counts[:n] - 1], backup[:n])


@operator
def eagle_prepare_inputs_padded_kernel_impl(ends, counts, starts, out, rejected, n):
    drafted = ends.diff(prepend=ends.new_zeros(1))
    rejected[:] = (drafted + 1 - counts) * (drafted > 0)
    out[:] = starts[1 : n + 1] - 1 - rejected


@operator
def eagle_step_slot_mapping_metadata_kernel_impl(positions, tables, lengths, out, slots, *sizes):
    size, limit, padding = sizes
    n, fits = len(positions), positions + 1 < limit
    out[:n] = (positions + 1) * fits
    slots[:] = padding
    slots[:n] = torch.where(fits, slots_of(tables, torch.arange(n), out[:n], size), padding)
    lengths[:n] = (lengths[:n] * fits + 1).clamp(max=limit)


# vLLM 0.35's runner, which has no drafts on a CPU.


@operator
def gather_block_table_cpu(tables, out, owners, counts, padded):
    in_use = torch.arange(tables.shape[1]) < counts[owners, None]
    out[: len(owners)] = tables[owners] * in_use


@operator
def compute_slot_mapping_cpu(tables, out, owners, starts, positions, size, enabled, padding):
    out[:] = padding
    if enabled:
        rows, _ = each_token(starts, owners)
        out[: len(rows)] = slots_of(tables, rows, positions[: len(rows)], size)


@operator
def prepare_prefill_inputs_cpu(out, following, owners, starts, tokens, prefill_lengths, computed):
    rows, places = each_token(starts, owners)
    out[: len(rows)] = tokens[rows, computed[rows] + places]  # decodes are overwritten later


@operator
def prepare_pos_seq_lens_cpu(owners, starts, computed, positions, lengths):
    rows, places = each_token(starts, owners)
    positions[: len(rows)] = computed[rows] + places
    lengths[:] = 0
    lengths[: len(owners)] = computed[owners] + starts[: len(owners) + 1].diff()


@operator
def combine_sampled_and_draft_tokens_cpu(
    out, owners, sampled, starts, lengths, prefill_lengths, *_
):
    lasts = starts[1 : len(owners) + 1].long() - 1
    decoding = lengths[: len(owners)] > prefill_lengths[owners]
    out[lasts[decoding]] = sampled.flatten()[owners[decoding]].to(out.dtype)
    return lasts


@operator
def post_update_cpu(owners, computed, last, seen, sampled, counts, _, starts, tokens, lengths):
    computed[owners] += starts[: len(owners) + 1].diff()
    rows, new = owners[counts > 0], sampled[counts > 0, 0]
    last.view(-1)[rows] = new.to(last.dtype)
    tokens[rows, lengths[rows]] = new.to(tokens.dtype)
    lengths[rows] += 1
    if seen is not None:
        seen[rows, new] += 1


@operator
def get_prompt_logprobs_token_ids_cpu(count, starts, owners, computed, tokens):
    rows, places = each_token(starts, owners)
    return tokens[rows, (computed[rows] + places + 1).clamp(max=tokens.shape[1] - 1)].long()


@operator
def gumbel_sample_cpu(logits, owners, temperatures, seeds, positions, unscaled, *_):
    heat = temperatures[owners]
    scaled = logits / torch.where(heat > 0, heat, 1)[:, None] if unscaled else logits
    return torch.where(heat > 0, draw(scaled), logits.argmax(-1))
