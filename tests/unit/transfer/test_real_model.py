"""A transformers model gives the same output whichever way its KV has come."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel
from kvstate.cli.commands.demo import DEFAULT_MODEL
from kvstate.transfer import Export, import_sequence, load_prefixes, save_prefixes
from tests.unit.adapters.models import FAMILIES, plain_tokens, random_tokens, shared

PROMPT, NEW_TOKENS = random_tokens(45), 12
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
TINY = ["llama", "gemma3_text"]


def model_named(name):
    if name in FAMILIES:
        return shared(name)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def paged(model, **settings):
    return PagedModel(model, CacheConfig(num_blocks=16, tokens_per_block=4, **settings))


def offload_and_hand_over(name, folder):
    """Checks the host tier, leaves an export and a saved prefix, and returns the right output."""
    model = model_named(name)
    (expected,) = plain_tokens(model, [PROMPT], **GREEDY)
    with paged(model, host_blocks=64, pin_budget=1) as served:
        cache = served.cache
        served.generate([PROMPT], max_new_tokens=1)
        served.generate([random_tokens(64, seed=1)], max_new_tokens=1)
        save_prefixes(cache, folder / f"{Path(name).name}.saved", [PROMPT], model=name)
        (completion,) = served.generate([PROMPT], **GREEDY)
        assert cache.stats().onboarded_blocks >= 11
        assert (completion.tokens, completion.num_reused_tokens) == (expected, 44)
        sequence = cache.admit(PROMPT)
        first = served.forward([sequence]).argmax(-1)
        cache.commit(sequence)
        cache.append([sequence], first)
        with Export(cache, sequence, model=name) as export:
            cache.release(sequence)
            (folder / f"{Path(name).name}.sent").write_bytes(export.read())
    return expected


def take_over(name, folder):
    model = model_named(name)
    with paged(model) as served:
        cache = served.cache
        data = (folder / f"{Path(name).name}.sent").read_bytes()
        sequence = import_sequence(cache, data, model=name)
        imported = sequence.num_committed_tokens
        for _ in range(NEW_TOKENS - 1):
            token = served.forward([sequence]).argmax(-1)
            cache.commit(sequence)
            cache.append([sequence], token)
    with paged(model) as served:
        load_prefixes(served.cache, folder / f"{Path(name).name}.saved", model=name)
        (completion,) = served.generate([PROMPT], **GREEDY)
    return {
        "imported": [imported, sequence.tokens[len(PROMPT) :]],
        "loaded": [completion.num_reused_tokens, completion.tokens],
    }


def check_in_another_process(names, folder):
    expected = [offload_and_hand_over(name, folder) for name in names]
    command = [sys.executable, "-m", "tests.unit.transfer.test_real_model", folder, *names]
    other = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, timeout=600)
    assert other.returncode == 0, other.stderr.decode()
    assert json.loads(other.stdout) == [
        {"imported": [45, tokens], "loaded": [44, tokens]} for tokens in expected
    ]


def test_identical_output_after_an_offload_an_export_and_a_restart(tmp_path):
    check_in_another_process(TINY, tmp_path)


@pytest.mark.slow
def test_the_same_with_a_trained_model(tmp_path):
    check_in_another_process([DEFAULT_MODEL], tmp_path)


if __name__ == "__main__":
    print(json.dumps([take_over(name, Path(sys.argv[1])) for name in sys.argv[2:]]))
