"""Models with recurrent layers, whose states live in the pool beside their KV."""

import re
from functools import cache

import pytest
import torch
import transformers

from kvstate import (
    AttentionGroup,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    RecurrentGroup,
    RequestTooLarge,
    replay,
)
from kvstate.adapters.transformers import PagedModel, UnsupportedModel, cache_groups
from tests.unit.adapters.models import HYBRIDS, build, plain_tokens, random_tokens, tokens_of

CONFIG = CacheConfig(memory_bytes=1 << 20, tokens_per_block=4)
TOLERANCE = 1e-4
OPENING = random_tokens(24)


@cache
def hybrid(family="qwen3_next"):
    """Its states fade slowly, so that a wrong one shows."""
    model = build(family, initializer_range=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)
    return model


def gap(paged, tokens, found):
    with torch.no_grad():
        expected = paged.model(torch.tensor([tokens]), use_cache=False).logits[0, -len(found) :]
    return (found - expected).abs().max()


def generate_rightly(paged, prompts, **options):
    """Returns how many tokens each prompt reused."""
    completions = paged.generate(prompts, max_new_tokens=3, output_logits=True, **options)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert gap(paged, prompt + completion.tokens[:-1], completion.logits) < TOLERANCE
    return [completion.num_reused_tokens for completion in completions]


@pytest.mark.parametrize("family", HYBRIDS)
def test_logits_after_reuse_are_plain_ones_and_not_with_a_zeroed_state(family):
    if family == "jamba" and transformers.__version__.startswith("5.22."):
        pytest.skip("this release cannot resume Jamba at all, so it is refused")
    paged = PagedModel(hybrid(family), CONFIG, chunk_tokens=10)
    paged.generate([[*OPENING, 1]], max_new_tokens=1)
    prompts = [OPENING + random_tokens(length, seed=length) for length in (13, 5)]
    assert generate_rightly(paged, [*prompts, [7]]) == [24, 24, 0]

    shapes = paged.cache.config.groups[-1].shapes
    for shape in set(shapes):  # the convolutions alone, and the matrices alone
        sequence = paged.cache.admit([*OPENING, 0, 2, 3], store=False)
        assert sequence.num_reused_tokens == 24
        for part in (part for part, each in enumerate(shapes) if each == shape):
            paged.pool.state(part)[sequence.state] = 0
        found = paged.forward([sequence], all_logits=True)
        assert gap(paged, sequence.tokens, found) > 10 * TOLERANCE


def test_states_are_kept_at_ends_forks_and_named_boundaries():
    paged = PagedModel(hybrid(), CONFIG)
    (answer,) = paged.generate([OPENING[:22]], max_new_tokens=4, boundaries=[[8]])
    for prompt, reused in [
        (OPENING[:22] + answer.tokens, 25),  # all but the token that was never fed back
        ([*OPENING[:21], 0], 20),
        ([*OPENING[:17], 0, 1, 1, 1, 1], 8),
        ([*OPENING[:16], 0, 2], 16),  # where the prompt before left the KV
    ]:
        assert generate_rightly(paged, [prompt]) == [reused]


def test_prompts_of_one_batch_compute_their_shared_start_once():
    paged = PagedModel(hybrid(), CONFIG)
    prompts = [OPENING[:length] + [0] * 9 for length in (20, 12, 16)]
    assert generate_rightly(paged, prompts) == [0, 12, 16]


@pytest.mark.parametrize("config", [CONFIG, CacheConfig(num_blocks=64, tokens_per_block=4)])
def test_beams_equal_plain_ones_and_their_log_replays(config, tmp_path):
    model, prompts = hybrid("falcon_h1"), [OPENING, OPENING[:9]]
    options = {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2}
    expected = [row for prompt in prompts for row in plain_tokens(model, [prompt], **options)]
    with PagedModel(model, config, log=tmp_path / "log") as paged:
        for _ in range(2):
            assert tokens_of(paged.generate(prompts, **options)) == expected
        live = paged.cache.snapshot()
    assert replay(tmp_path / "log", until=live.last_event).snapshot() == live


def test_a_preempted_sequence_resumes_from_the_host():
    sizes = {"memory_bytes": 64 << 10, "host_bytes": 1 << 20, "tokens_per_block": 4}
    paged = PagedModel(hybrid(), CacheConfig(**sizes))
    sequence = paged.cache.admit(OPENING[:23])
    paged.prefill([sequence])
    paged.cache.release(sequence)
    kinds = set()
    for seed in range(1, 5):
        paged.generate([random_tokens(100, seed)], max_new_tokens=1)
    paged.cache.subscribe(lambda events: kinds.update(type(each).__name__ for each in events))
    sequence = paged.cache.admit(OPENING)
    assert (sequence.num_reused_tokens, "Moved" in kinds) == (23, True)
    assert gap(paged, OPENING, paged.prefill([sequence])) < TOLERANCE


def test_a_running_sequence_goes_on_after_a_resize():
    sizes = {"memory_bytes": 64 << 10, "max_memory_bytes": 256 << 10, "tokens_per_block": 4}
    paged = PagedModel(hybrid(), CacheConfig(**sizes))
    paged.cache.resize(256 << 10)
    paged.generate([random_tokens(60, seed) for seed in range(1, 9)], max_new_tokens=1)
    sequence = paged.cache.admit(OPENING)
    paged.prefill([sequence])
    before = sequence.state, sequence.block_ids
    paged.cache.resize(64 << 10)
    assert sequence.state != before[0]
    assert sequence.block_ids != before[1]
    paged.cache.extend(sequence, [1, 2])
    assert gap(paged, sequence.tokens, paged.prefill([sequence])) < TOLERANCE


def test_rejected_drafts_leave_no_trace():
    paged = PagedModel(hybrid(), CONFIG)
    cache = paged.cache
    sequence, other = cache.admit(OPENING), cache.admit([3, 4])
    paged.prefill([sequence])
    cache.extend(sequence, [1, 2, 3], draft=True)
    found = paged.forward([other, sequence], all_logits=True)
    assert gap(paged, sequence.tokens, found[2:]) < TOLERANCE
    cache.truncate(sequence, len(OPENING) + 2)
    cache.commit(sequence)
    cache.extend(sequence, [9])
    assert gap(paged, [*OPENING, 1, 2, 9], paged.prefill([sequence])) < TOLERANCE


def test_a_state_takes_each_token_once_and_in_order():
    paged = PagedModel(hybrid(), CONFIG)
    sequence = paged.cache.admit(OPENING)
    with pytest.raises(InvalidArgument, match=r"at token 23: .* after 0 tokens"):
        paged.forward([sequence], num_tokens=1)
    paged.forward([sequence])
    for again in (paged.forward, paged.prefill):
        with pytest.raises(InvalidArgument, match=r"at token 0: .* after 24 tokens"):
            again([sequence])
    with pytest.raises(InvalidArgument, match=r"commit only 20 tokens: .* after 24 tokens"):
        paged.cache.commit(sequence, *sequence.checkpoints)
    with pytest.raises(InvalidArgument, match="be held before its commit"):
        paged.cache.hold(sequence)
    paged.cache.extend(sequence, [1])
    assert gap(paged, sequence.tokens, paged.forward([sequence], num_tokens=1)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_forgets_its_state_is_refused(dtype):
    model = build("qwen3_5_text").to(dtype)
    assert PagedModel(model, CONFIG).pool.state(1).dtype == torch.float32

    def forget(module, args, kwargs):
        for given in (each for each in kwargs.values() if hasattr(each, "layers")):
            if (matrix := given.layers[module.layer_idx].recurrent_states[0]) is not None:
                matrix.zero_()

    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data.fill_(-3)
        layer.linear_attn.register_forward_pre_hook(forget, with_kwargs=True)
    with pytest.raises(UnsupportedModel, match="do not resume rightly"):
        PagedModel(model, CONFIG)


def test_a_state_that_the_config_does_not_describe_is_refused():
    model = build("lfm2")
    model.config.conv_L_cache += 1
    with pytest.raises(UnsupportedModel, match="not shaped as its config says"):
        PagedModel(model, CONFIG)


def test_a_budget_that_is_too_small_names_one_that_works():
    with pytest.raises(ConfigError, match="memory_bytes") as refusal:
        PagedModel(hybrid(), CacheConfig(memory_bytes=100))
    smallest = max(int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", str(refusal.value)))
    with pytest.raises(ConfigError):
        PagedModel(hybrid(), CacheConfig(memory_bytes=smallest - 1))
    paged = PagedModel(hybrid(), CacheConfig(memory_bytes=smallest))
    assert generate_rightly(paged, [OPENING[:5], OPENING[5:9]]) == [0, 0]
    prompts, served = [OPENING[:5], random_tokens(300)], paged.pool.last_event
    with pytest.raises(RequestTooLarge) as too_large:
        paged.generate(prompts, max_new_tokens=3)
    assert paged.pool.last_event == served
    paged = PagedModel(hybrid(), CacheConfig(memory_bytes=too_large.value.needed_bytes))
    generate_rightly(paged, prompts)


def test_groups_and_boundaries_are_checked():
    model = hybrid()
    groups = cache_groups(model.config, model.dtype)
    paged = PagedModel(model, CacheConfig(memory_bytes=1 << 20, groups=groups))
    other = AttentionGroup(), RecurrentGroup(shapes=[(2,)], dtypes=["float32"])
    with pytest.raises(ConfigError, match="RecurrentGroup is not the model's"):
        PagedModel(model, CacheConfig(num_blocks=8, groups=other))
    for boundaries in (4, [4], [[4], [4]], [[25]], [[1.5]]):
        with pytest.raises(InvalidArgument, match="boundar"):
            paged.generate([OPENING], max_new_tokens=1, boundaries=boundaries)
