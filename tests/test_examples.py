"""The examples check their own results; this runs them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from kvstate import CacheConfig, RequestTooLarge
from kvstate.adapters.transformers import PagedModel
from tests.unit.adapters.models import holds_nothing, plain_tokens, random_tokens, shared

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = DOCS / "examples"


def run_example(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_listed(path):
    """The packaging tests run them all, from the wheel."""
    assert f"(../examples/{path.name})" in (DOCS / "guides/engine.md").read_text()


def test_the_smallest_engine_is_under_100_lines():
    assert len((EXAMPLES / "engine_loop.py").read_text().splitlines()) < 100


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_model_that_drafts_for_itself_is_always_right(family):
    """The output cannot show a fault in the draft model's KV, but the acceptance does."""
    example = runpy.run_path(str(EXAMPLES / "speculative_decoding.py"))
    config, prompt = CacheConfig(num_blocks=12, tokens_per_block=4), random_tokens(13)
    target, draft = (PagedModel(shared(family), config) for _ in range(2))
    tokens, accepted = example["generate"](target, draft, prompt, 22)
    assert [tokens[13:]] == plain_tokens(target.model, [prompt], max_new_tokens=22)
    assert accepted == [example["DRAFTS"]] * 6
    assert holds_nothing(target)
    assert holds_nothing(draft)


def test_the_scheduler_refuses_a_request_that_could_never_finish():
    example = runpy.run_path(str(EXAMPLES / "continuous_batching.py"))
    paged = PagedModel(shared("llama"), CacheConfig(num_blocks=3, tokens_per_block=4))
    scheduler, fitting = example["Scheduler"](paged), example["Request"]([1, 2], 13)
    with pytest.raises(RequestTooLarge):
        scheduler.submit(example["Request"]([1, 2], 14))
    scheduler.submit(fitting)
    for _ in range(12):  # the last only finishes the one before it
        scheduler.step()
    assert [fitting.tokens[2:]] == plain_tokens(paged.model, [[1, 2]], max_new_tokens=11)


@pytest.mark.slow
def test_the_smallest_engine_serves_a_downloaded_model(monkeypatch):
    run_example(EXAMPLES / "engine_loop.py", monkeypatch, "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.slow
def test_the_guide_to_tensor_parallelism_runs_on_two_ranks(tmp_path):
    """The test of the manual runs it on one, which never makes a follower."""
    page = (DOCS / "guides/tensor-parallel.md").read_text()
    command = [sys.executable, "-c", re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1]]
    ranks = [
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        for number, rank in enumerate(ranks):
            assert f"rank {number} wrote slots [0, 1, 2]" in rank.communicate(timeout=300)[0]
            assert rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()
