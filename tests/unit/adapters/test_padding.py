"""`generate(**tokenizer(..., padding=True))`, and padded rows without their mask."""

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, StoppingCriteriaList

from kvstate import CacheConfig, InvalidArgument
from kvstate.adapters.transformers import PagedModel
from tests.unit.adapters.models import VOCABULARY, holds_nothing, plain_tokens, shared, tokens_of

TEXTS = ["BCDEFGHIJKLMNO", "BCDEFGHIJPQ", "R", "STUVWXYZ"]
ENDS = list(range(5, VOCABULARY, 3))
SEARCHES = {
    "greedy": {"repetition_penalty": 1.5},
    "greedy to an end": {"eos_token_id": ENDS},
    "no padding token": {"eos_token_id": ENDS, "pad_token_id": None},
    "samples": {"do_sample": True, "num_return_sequences": 2, "eos_token_id": ENDS},
    "beams": {"num_beams": 2, "num_return_sequences": 2, "eos_token_id": ENDS, "length_penalty": 0},
    "padded beams": {"num_beams": 2, "eos_token_id": ENDS, "length_penalty": 0, "pad_token_id": 3},
}


def tokenize(side="left", pad="A", **options):
    letters = Tokenizer(models.BPE({chr(ord("A") + i): i for i in range(VOCABULARY)}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=pad, padding_side=side)
    return tokenizer(TEXTS, **{"padding": True, "return_tensors": "pt", **options})


def wrap(family="llama", num_blocks=128):
    return PagedModel(shared(family), CacheConfig(num_blocks=num_blocks, tokens_per_block=4))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_a_tokenizers_batch_gives_what_transformers_gives_for_left_padding(family, search):
    paged, options = wrap(family), {"max_length": 22, **SEARCHES[search]}
    left, right = (tokenize(side, "a", pad_to_multiple_of=8) for side in ("left", "right"))
    torch.manual_seed(1)
    expected = paged.model.generate(**left, **options)
    for batch in left, right:
        expected[:, :16] = batch.input_ids.repeat_interleave(len(expected) // len(TEXTS), dim=0)
        torch.manual_seed(1)
        assert torch.equal(paged.generate(**batch, **options), expected)
    assert holds_nothing(paged)


@pytest.mark.parametrize("search", [name for name in SEARCHES if name != "samples"])
def test_turns_are_joined_into_the_same_tensor(search):
    paged, options = wrap(num_blocks=9), {**tokenize(), "max_new_tokens": 8, **SEARCHES[search]}
    assert torch.equal(paged.generate(**options), paged.model.generate(**options))
    assert paged.cache.stats().refusals
    with pytest.raises(InvalidArgument, match="return_dict_in_generate needs a batch that fits"):
        paged.generate(**options, return_dict_in_generate=True)
    assert holds_nothing(paged)


def test_the_output_object_has_transformers_scores():
    paged = wrap()
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    found, expected = (each.generate(**tokenize(), **options) for each in (paged, paged.model))
    assert torch.equal(found.sequences, expected.sequences)
    assert found["sequences"] is found.sequences
    torch.testing.assert_close(found.scores, expected.scores, atol=2e-4, rtol=0)


def test_a_stopped_row_goes_on_as_in_transformers_if_no_token_ends_it():
    stop = StoppingCriteriaList([lambda rows, _: torch.arange(len(rows)) == 2])
    paged, options = wrap(), {**tokenize(), "max_new_tokens": 5, "stopping_criteria": stop}
    assert torch.equal(paged.generate(**options), paged.model.generate(**options))


@pytest.mark.parametrize(
    "form",
    [
        {"return_tensors": None},
        {"return_tensors": "np"},
        {"return_tensors": None, "padding": False},
        {"return_token_type_ids": True},
    ],
    ids=str,
)
def test_any_form_of_a_tokenizers_batch_will_do(form):
    paged = wrap()
    expected = paged.model.generate(**tokenize(), max_new_tokens=3)
    assert torch.equal(paged.generate(**tokenize(**form), max_new_tokens=3), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_neither_seen_nor_cached_with_or_without_its_mask(side):
    paged, batch = wrap(), tokenize(side)
    prompts = tokenize(padding=False, return_tensors=None).input_ids
    expected = plain_tokens(paged.model, prompts, max_new_tokens=4)
    paged.generate(prompts, max_new_tokens=1)
    for mask in batch.attention_mask.bool(), None:
        completions = paged.generate(batch.input_ids, attention_mask=mask, max_new_tokens=4)
        assert tokens_of(completions) == expected
        assert [each.num_reused_tokens + 1 for each in completions] == list(map(len, prompts))


def test_padding_that_cannot_be_told_from_text_is_attended_to_with_a_warning():
    paged, rows = wrap(), tokenize().input_ids
    for prompts, options in (rows.tolist(), {}), (rows, {"eos_token_id": 0}):
        with pytest.warns(UserWarning, match="look padded with token 0"):
            completions = paged.generate(prompts, max_new_tokens=3, **options)
        expected = plain_tokens(paged.model, rows.tolist(), max_new_tokens=3, **options)
        assert tokens_of(completions) == expected
