import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedTokenizerFast,
    StoppingCriteriaList,
)

from kvstate import (
    AttentionGroup,
    CacheClosed,
    CacheConfig,
    InvalidArgument,
    InvalidTokens,
    OutOfBlocks,
    RequestTooLarge,
    ReuseScope,
)
from kvstate.adapters.transformers import PagedModel
from tests.unit.adapters.models import (
    FAMILIES,
    VOCABULARY,
    build,
    holds_nothing,
    plain_output,
    plain_tokens,
    random_tokens,
    shared,
    tokens_of,
)

PREFIX = random_tokens(18)
PROMPTS = [[*PREFIX, 1, 2, 3], [*PREFIX, 4, 5, 6, 7, 8, 9], [7], random_tokens(12, seed=1)]
ENDS = [5, 11, 17, 23]
SEARCHES = {
    "greedy": {},
    "greedy to an end": {"eos_token_id": ENDS},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "samples": {"do_sample": True, "top_k": 9, "temperature": 1.5, "num_return_sequences": 3},
    "samples to an end": {"do_sample": True, "eos_token_id": ENDS, "num_return_sequences": 3},
    "beams": {"num_beams": 4, "num_return_sequences": 4},
    "long beams": {"num_beams": 3, "eos_token_id": ENDS, "length_penalty": 2.0},
    "short beams": {
        "num_beams": 3,
        "num_return_sequences": 2,
        "eos_token_id": ENDS,
        "length_penalty": -1.0,
        "early_stopping": True,
        "min_new_tokens": 2,
    },
    "sampled beams": {"num_beams": 3, "do_sample": True},
}


def wrap(family="llama", num_blocks=128, **options):
    config = CacheConfig(num_blocks=num_blocks, tokens_per_block=4)
    return PagedModel(shared(family), config, **options)


def count_passes(model):
    """The number of tokens in each later forward pass, and the hook to remove."""
    sizes = []
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    return sizes, hook


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
def test_output_equals_plain_transformers_cold_and_warm(family, search):
    paged, options = wrap(family), {"max_new_tokens": 10, **SEARCHES[search]}
    torch.manual_seed(1)
    expected = plain_tokens(paged.model, PROMPTS, **options)
    for _ in range(2):
        torch.manual_seed(1)
        completions = paged.generate(PROMPTS, **options)
        assert tokens_of(completions) == expected
        assert holds_nothing(paged)
    assert [c.num_reused_tokens + 1 for c in completions] == [
        len(PROMPTS[c.prompt_index]) for c in completions
    ]
    if search.endswith("to an end"):
        assert len(set(map(len, expected))) > 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_logits_and_scores_equal_plain_transformers(family, beams):
    paged = wrap(family, chunk_tokens=7)
    options = {"max_new_tokens": 8, "num_beams": beams, "output_scores": True}
    plain = plain_output(paged.model, PROMPTS, return_dict_in_generate=True, **options)
    completions = paged.generate(PROMPTS, output_logits=True, **options)
    assert tokens_of(completions) == plain.sequences[:, -8:].tolist()
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = paged.model(torch.tensor([prompt + completion.tokens[:-1]])).logits[0, -8:]
        torch.testing.assert_close(completion.logits, expected, atol=2e-4, rtol=0)
    scores = plain.sequences_scores.tolist() if beams > 1 else [None] * len(PROMPTS)
    assert [completion.score for completion in completions] == pytest.approx(scores, abs=1e-4)


def test_a_batch_computes_a_shared_prefix_once_and_beams_share_their_prompt():
    paged = wrap()
    sizes, hook = count_passes(paged.model)
    with hook:
        completions = paged.generate(PROMPTS, max_new_tokens=1, num_beams=4)
    assert [completion.num_reused_tokens for completion in completions] == [0, 18, 0, 0]
    assert sizes == [21, 6 + 1 + 12]


def test_a_conversation_reuses_its_own_answer():
    paged = wrap()
    (first,) = paged.generate([PREFIX], max_new_tokens=9)
    longer = [*PREFIX, *first.tokens, 3, 4]
    (second,) = paged.generate([longer], max_new_tokens=5)
    assert second.num_reused_tokens == len(PREFIX) + 8
    assert [second.tokens] == plain_tokens(paged.model, [longer], max_new_tokens=5)


def test_scopes_and_store_keep_prompts_apart():
    paged = wrap()

    def reused(**options):
        return paged.generate([PREFIX], max_new_tokens=2, **options)[0].num_reused_tokens

    assert [reused(store=False), reused(), reused(scope=ReuseScope(salt="b"))] == [0, 0, 0]
    assert [reused(store=False), reused(scope=ReuseScope(salt="b"))] == [17, 17]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_batch_larger_than_the_pool_is_served_in_turns(family, beams):
    prompts = [PREFIX[:9] + random_tokens(5 + seed, seed) for seed in range(1, 7)]
    paged = wrap(family, num_blocks=9 + 3 * beams)
    options = {"max_new_tokens": 8, "num_beams": beams, "eos_token_id": ENDS[:2]}
    completions = paged.generate(prompts, **options)
    assert paged.cache.stats().refusals > 1
    assert tokens_of(completions) == plain_tokens(paged.model, prompts, **options)
    assert [completion.prompt_index for completion in completions] == list(range(6))
    assert holds_nothing(paged)


def test_a_constraint_sees_the_index_in_the_whole_batch():
    completions = wrap(num_blocks=6).generate(
        [random_tokens(18, seed) for seed in range(3)],
        max_new_tokens=2,
        prefix_allowed_tokens_fn=lambda index, _: [10 + index],
    )
    assert tokens_of(completions) == [[10, 10], [11, 11], [12, 12]]


def test_a_window_group_much_smaller_than_the_prompt_is_enough():
    groups = (AttentionGroup(), AttentionGroup(window=6, num_blocks=6))
    config = CacheConfig(num_blocks=40, tokens_per_block=4, groups=groups)
    paged, prompt = PagedModel(shared("gemma3_text"), config, chunk_tokens=8), random_tokens(90)
    assert tokens_of(paged.generate([prompt], max_new_tokens=30)) == plain_tokens(
        paged.model, [prompt], max_new_tokens=30
    )


def test_blocks_come_back_from_the_host_tier():
    config = CacheConfig(num_blocks=8, tokens_per_block=4, host_blocks=32)
    paged, prompts = PagedModel(shared("llama"), config), [PREFIX, random_tokens(24, 2), PREFIX]
    first, _, again = (paged.generate([each], max_new_tokens=6)[0] for each in prompts)
    assert paged.cache.stats().onboarded_blocks > 0
    assert (again.tokens, again.num_reused_tokens) == (first.tokens, 17)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_lengths_and_defaults_follow_transformers():
    model = build("llama")
    paged = PagedModel(model)
    given = GenerationConfig(max_new_tokens=3, num_beams=2)
    for options in ({}, {"max_length": 30}, {"generation_config": given}):
        expected = plain_tokens(model, PROMPTS, **options)
        assert tokens_of(paged.generate(PROMPTS, **options)) == expected
    assert given == GenerationConfig(max_new_tokens=3, num_beams=2)
    model.generation_config.update(max_new_tokens=7, eos_token_id=ENDS, repetition_penalty=2.0)
    assert tokens_of(paged.generate(PROMPTS)) == plain_tokens(model, PROMPTS)
    endless = paged.generate(PROMPTS, eos_token_id=None)
    assert [len(completion.tokens) for completion in endless] == [7] * 4


def test_settings_for_transformers_own_cache_change_nothing_wherever_they_are_given():
    paged = PagedModel(build("llama"))
    expected = plain_tokens(paged.model, PROMPTS, max_new_tokens=3)
    paged.model.generation_config.update(prefill_chunk_size=5, cache_implementation="static")
    given = GenerationConfig(max_new_tokens=3)
    assert tokens_of(paged.generate(PROMPTS, generation_config=given)) == expected
    assert tokens_of(paged.generate(PROMPTS, max_new_tokens=3, use_cache=True)) == expected


def test_a_custom_generate_is_refused():
    paged = PagedModel(build("llama"))
    paged.model.generate = paged.model.generate  # as `from_pretrained` installs one
    with pytest.raises(InvalidArgument, match="custom generate"):
        paged.generate(PROMPTS)


def test_ending_tokens_may_be_a_tensor():
    paged, options = wrap(), {"max_new_tokens": 10, "pad_token_id": None}
    completions = paged.generate(PROMPTS, eos_token_id=torch.tensor(ENDS), **options)
    assert tokens_of(completions) == plain_tokens(
        paged.model, PROMPTS, eos_token_id=ENDS, **options
    )


def test_a_row_that_a_criterion_stops_has_no_padding_and_is_not_computed_further():
    paged = wrap()
    whole = tokens_of(paged.generate(PROMPTS[:2], max_new_tokens=6))
    stop = StoppingCriteriaList([lambda rows, _: torch.tensor([rows.shape[1] >= 26, False])])
    sizes, hook = count_passes(paged.model)
    with hook:
        completions = paged.generate(PROMPTS[:2], max_new_tokens=6, stopping_criteria=stop)
    assert tokens_of(completions) == [whole[0][:2], whole[1]]
    assert sizes == [2, 2, 1, 1, 1, 1]


def test_a_stop_string_ends_a_row():
    letters = {chr(ord("A") + token): token for token in range(VOCABULARY)}
    inner = Tokenizer(models.BPE(letters, []))
    inner.decoder = decoders.Fuse()
    tokenizer, paged = PreTrainedTokenizerFast(tokenizer_object=inner), wrap()
    (whole,) = tokens_of(paged.generate([PREFIX], max_new_tokens=9))
    options = {"stop_strings": tokenizer.decode(whole[2:5]), "tokenizer": tokenizer}
    assert tokens_of(paged.generate([PREFIX], max_new_tokens=9, **options)) == [whole[:5]]


def test_a_step_past_the_end_as_on_an_accelerator_computes_nothing(monkeypatch):
    paged, verdicts = wrap(), [False]
    expected = plain_tokens(paged.model, PROMPTS, max_new_tokens=3)

    def one_step_late(_, finished, *args, **options):
        verdicts.append(finished)
        return not verdicts[-2]

    monkeypatch.setattr(type(paged.model), "_has_unfinished_sequences", one_step_late)
    assert tokens_of(paged.generate(PROMPTS, max_new_tokens=3)) == expected
    assert verdicts[-2:] == [True, True]
    assert holds_nothing(paged)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.flatten().tolist())

    def end(self):
        self.append("end")


def test_a_streamer_gets_each_token():
    streamer = Streamer()
    (completion,) = wrap().generate([PREFIX], max_new_tokens=3, streamer=streamer)
    assert streamer == [PREFIX, *([token] for token in completion.tokens), "end"]
    small = wrap(num_blocks=6)
    with pytest.raises(InvalidArgument, match="streamer needs a batch that fits"):
        small.generate(PROMPTS, max_new_tokens=1, streamer=streamer)
    assert holds_nothing(small)


@pytest.mark.parametrize("failing_pass", range(4))
def test_a_failed_forward_pass_leaks_nothing_and_caches_nothing_unwritten(failing_pass):
    paged, passes = wrap(), iter(range(99))
    options = {"max_new_tokens": 6, "num_beams": 2}
    expected = plain_tokens(paged.model, PROMPTS, **options)

    def interrupt(*_):
        if next(passes) == failing_pass:
            raise KeyboardInterrupt

    with (
        paged.model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        paged.generate(PROMPTS, **options)
    assert holds_nothing(paged)
    assert plain_tokens(paged.model, PROMPTS, **options) == expected
    assert tokens_of(paged.generate(PROMPTS, **options)) == expected


def test_a_failing_logits_processor_leaks_nothing():
    paged = wrap()
    failing = LogitsProcessorList([lambda rows, scores: scores + 1 // (27 - rows.shape[1])])
    with pytest.raises(ZeroDivisionError):
        paged.generate(PROMPTS, max_new_tokens=6, num_beams=3, logits_processor=failing)
    assert holds_nothing(paged)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([1, 2, 3], {}, InvalidTokens, "prompt 0 of the list of prompts"),
        (["text"], {}, InvalidTokens, "not str"),
        (None, {}, InvalidTokens, "list of token lists"),
        ([[1], []], {}, InvalidTokens, "prompt 1 .* at least one token"),
        ([[1], [VOCABULARY]], {}, InvalidTokens, "prompt 1 .* vocabulary of 48"),
        ([[1] * 97], {}, InvalidTokens, "96 positions"),
        ([[1], [1] * 60], {"max_new_tokens": 30}, RequestTooLarge, "23 blocks"),
        ([[1]], {"max_new_tokens": 0}, InvalidArgument, "max_new_tokens"),
        ([[1]], {"num_beams": 0}, InvalidArgument, "num_beams"),
        ([PREFIX], {"max_length": 18}, InvalidArgument, "no room within max_length=18"),
        ([[1]], {"num_return_sequences": 2}, InvalidArgument, "num_return_sequences"),
        ([[1]], {"max_tokens": 3}, InvalidArgument, "does not take max_tokens"),
        ([[1]], {"attention_mask": [[1], [1]]}, InvalidArgument, "2 rows for 1 prompts"),
        ([[1]], {"attention_mask": [[1, 1]]}, InvalidArgument, "for each of 1 tokens"),
        ([[1]], {"attention_mask": [[2]]}, InvalidArgument, "a 0 or a 1"),
        ([[1]], {"attention_mask": torch.ones(1)}, InvalidArgument, "row 0 of attention_mask"),
        ([[1]], {"attention_mask": 1}, InvalidArgument, "a list of rows"),
        ([[1], [2]], {"attention_mask": [[1], [0]]}, InvalidTokens, "prompt 1 .* all padding"),
        ([[1]], {"input_ids": [[1]]}, InvalidArgument, "not both"),
        (None, {"input_ids": []}, InvalidTokens, "no rows"),
        ([[1]], {"token_type_ids": [[0]]}, InvalidArgument, "does not take token_type_ids"),
        ([[1]], {"position_ids": [[3]]}, InvalidArgument, "does not take position_ids"),
        ([[1]], {"cache_implementation": "quantized"}, InvalidArgument, "a quantized cache"),
        ([[1]], {"guidance_scale": 2.0}, InvalidArgument, "guidance_scale"),
        ([[1]], {"prompt_lookup_num_tokens": 2}, InvalidArgument, "assisted generation"),
        ([[1]], {"generation_config": {}}, InvalidArgument, "GenerationConfig"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(prompts, options, error, message):
    paged = wrap("gpt2", num_blocks=20)
    before = paged.cache.snapshot()
    with pytest.raises(error, match=message):
        paged.generate(prompts, **options)
    assert paged.cache.snapshot() == before


def test_running_out_of_positions_is_named():
    paged = wrap("gpt2")
    with pytest.raises(InvalidTokens, match="97 tokens are more than the model's 96 positions"):
        paged.generate([[1] * 95], max_new_tokens=5)
    assert holds_nothing(paged)


def test_a_pool_that_others_hold_is_reported():
    paged = wrap(num_blocks=8)
    paged.cache.admit([1] * 24, request_id="other")
    with pytest.raises(OutOfBlocks, match="other"):
        paged.generate([PREFIX], max_new_tokens=2)


def test_prompts_may_be_tensors_and_a_closed_model_says_so():
    with wrap() as paged:
        assert paged.generate([]) == []
        completions = paged.generate(torch.tensor([PREFIX, PREFIX]), max_new_tokens=3)
        assert tokens_of(completions) == plain_tokens(paged.model, [PREFIX], max_new_tokens=3) * 2
    with pytest.raises(CacheClosed):
        paged.generate([PREFIX], max_new_tokens=3)
