"""A real model's KV and states through a store."""

import copy
import json
import runpy
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from kvstate import CacheConfig, InvalidArgument, ReuseScope
from kvstate.adapters.transformers import PagedModel
from kvstate.demo import comparison
from tests.helpers import keep, record
from tests.unit.adapters.models import random_tokens, shared
from tests.unit.stores.support import PATIENT, objects

CONFIG, PROMPT = CacheConfig(num_blocks=32, tokens_per_block=4), random_tokens(22)
EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "stored_catalogue.py"


def continued(paged, prompt, **options):
    paged.store.deadline = PATIENT
    (done,) = paged.generate([prompt], max_new_tokens=4, output_logits=True, **options)
    with torch.no_grad():
        expected = paged.model(torch.tensor([prompt + done.tokens[:-1]])).logits[0, -4:]
    torch.testing.assert_close(done.logits, expected, atol=1e-4, rtol=1e-4)
    return done


def restarted(model, place, prompt, **options):
    with PagedModel(model, CONFIG, store=place, **options) as paged:
        return continued(paged, prompt)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_a_conversation_goes_on_after_a_restart(tmp_path, family):
    first = restarted(shared(family), tmp_path, PROMPT)
    second = restarted(shared(family), tmp_path, [*PROMPT, *first.tokens, 5, 6])
    assert (first.num_reused_tokens, second.num_reused_tokens) == (0, 25)
    again = restarted(shared(family), tmp_path, PROMPT).num_reused_tokens
    assert again == (20 if family == "qwen3_next" else 21)


def test_other_weights_under_the_same_name_are_kept_apart(tmp_path):
    old, new = shared("llama"), copy.deepcopy(shared("llama"))
    with PagedModel(new, CONFIG, store=tmp_path) as paged:
        continued(paged, PROMPT)
        paged.store.flush()
        assert restarted(old, tmp_path, PROMPT).num_reused_tokens == 21
        paged.cache.clear()
        assert paged.store.flush()  # which must not take the old weights for the new ones
        new.model.layers[0].self_attn.k_proj.weight.data *= 2
        assert continued(paged, PROMPT).num_reused_tokens == 0
    assert [restarted(model, tmp_path, PROMPT).num_reused_tokens for model in (old, new)] == [0, 21]
    assert restarted(new, tmp_path, PROMPT, revision="stated").num_reused_tokens == 0


def test_a_model_that_was_saved_and_loaded_finds_its_kv(tmp_path):
    model = copy.deepcopy(shared("qwen3_next"))
    restarted(model, tmp_path, PROMPT)
    model.save_pretrained(tmp_path / "model")
    loaded = type(model).from_pretrained(tmp_path / "model")
    assert restarted(loaded, tmp_path, PROMPT).num_reused_tokens == 20


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_change_unannounced_are_refused_until_a_clear(tmp_path, assign):
    model = copy.deepcopy(shared("llama"))
    with PagedModel(model, CONFIG, store=tmp_path) as paged:
        model.load_state_dict(shared("llama", 1).state_dict(), assign=assign)
        with pytest.raises(InvalidArgument, match="weights have changed"):
            continued(paged, PROMPT)
        paged.cache.clear()
        assert [continued(paged, PROMPT).num_reused_tokens for _ in range(2)] == [0, 21]
    assert restarted(shared("llama"), tmp_path, PROMPT).num_reused_tokens == 0


def test_what_may_not_be_cached_is_not_saved(tmp_path):
    with PagedModel(shared("llama"), CONFIG, store=tmp_path) as paged:
        continued(paged, PROMPT, store=False)
    assert not objects(tmp_path)


def test_each_prompt_has_its_own_scope_retention_and_id():
    paged, scopes = PagedModel(shared("llama"), CONFIG), [ReuseScope(salt=name) for name in "aba"]
    events, terms = record(paged.cache), {"scope": scopes, "request_ids": ["x", 7, None]}
    done = paged.generate([PROMPT] * 3, retention=[None, keep(80), None], max_new_tokens=1, **terms)
    assert [each.num_reused_tokens for each in done] == [0, 0, 21]
    assert [event.request for event in events if event.kind == "Admitted"][:2] == ["x", "7"]
    priorities = {(run.scope.salt, run.priority) for run in paged.cache.snapshot().runs}
    assert priorities == {("a", 35), ("b", 80)}
    del events[:]
    for mistake in ({"scope": scopes}, {"request_ids": "ab"}, {"retention": [None, 80]}):
        with pytest.raises(InvalidArgument, match=next(iter(mistake))):
            paged.generate([PROMPT] * 2, max_new_tokens=1, **mistake)
    assert not events


def test_the_demo_starts_warm_the_second_time(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(comparison, "SEARCHES", comparison.SEARCHES[:1])
    arguments = ("demo", "--model", "tiny", "--store", tmp_path, "--json")
    cold, warm = (json.loads(run_cli(*arguments)[1]) for _ in range(2))
    assert (cold["store_tokens"], warm["store_tokens"]) == (0, cold["reused_tokens"])
    assert (warm["identical"], warm["log_rebuilds_tree"]) == (True, True)
    status, _, error = run_cli("demo", "--store", "ftp://127.0.0.1")
    assert (status, "Loading" in error) == (2, False)


def test_the_catalogue_example_hits_every_product(tmp_path, capsys):
    example, options = runpy.run_path(str(EXAMPLE)), {"products": 20, "model": "tiny"}
    example["publish"](Namespace(store=tmp_path, **options))
    example["score"](Namespace(store=tmp_path, **options))
    assert "Each was a hit" in capsys.readouterr().out
