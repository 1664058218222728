"""Runs vLLM's own scheduler tests on its cache manager and then on kvstate: `make vllm-upstream`.

The tests come from vLLM's source distribution, and are kept in the environment's folder. Those
that need a model other than facebook/opt-125m fail on both, since the hub is turned off. They
expect hits in whole blocks, so kvstate runs with `partial_reuse` off. Every test that only kvstate
fails must have its cause in `CAUSES`, or the exit status is 1.
"""

import json
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest

FILES = ["tests/v1/core/test_scheduler.py", "tests/v1/core/test_async_scheduler.py"]
FOLDER = Path(sys.prefix, "upstream")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# By the start of the test's name.
CAUSES = {
    "Recurrent layers are refused.": ("test_hybrid_",),
    "Cross-attention is refused.": ("test_cross_attn_", "test_variable_length_cross_attn_"),
    "Diffusion models are refused.": ("test_diffusion_",),
    "Auxiliary outputs, which are refused, look blocks up by vLLM's hashes.": (
        "test_routed_experts_hashes_",
        "test_evicted_blocks_release_their_auxiliary_outputs",
    ),
    "It expects blocks to be cached before the step that loads or computes them.": (
        "test_kv_connector_basic",
    ),
    "It asks for EAGLE's rule through a hasher of its own, with no drafter.": (
        "test_scheduler_publishes_lookahead_blocks_at_allocation",
    ),
}


def fetch():
    release = version("vllm")
    source = FOLDER / f"vllm-{release}"
    if source.exists():
        return source
    # pip reads the package's metadata, which without isolation needs no second torch.
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "setuptools-scm", "setuptools-rust", "wheel"], check=True)
    options = ["--no-deps", "--no-binary=vllm", "--no-build-isolation", f"--dest={FOLDER}"]
    building = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": release}
    subprocess.run([*pip, "download", *options, f"vllm=={release}"], check=True, env=building)
    with tarfile.open(f"{source}.tar.gz") as archive:
        tests = [item for item in archive if item.name.startswith(f"{source.name}/tests/")]
        archive.extractall(FOLDER, [item for item in tests if item.isfile()], filter="data")
    return source


def stand_in_for_opt(source):
    """The tests read only a configuration and a tokenizer, which a folder of that name can hold."""
    from transformers import AutoTokenizer, LlamaConfig

    folder = source / "facebook/opt-125m"
    if not (folder / "config.json").exists():
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        shape = {"vocab_size": 50272, "max_position_embeddings": 2048}
        LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)


class Recorder:
    """A pytest plug-in that notes each outcome, and puts kvstate's schedulers in vLLM's place."""

    def __init__(self, on_kvstate):
        self.on_kvstate, self.errors = on_kvstate, {}

    def pytest_collection_finish(self):
        if not self.on_kvstate:
            return
        from kvstate.adapters.vllm.scheduler import Async, Sync

        def on_whole_blocks(ours):
            def __init__(self, vllm_config, *args, **kwargs):
                vllm_config.additional_config = {"kvstate": {"partial_reuse": False}}
                ours.__init__(self, vllm_config, *args, **kwargs)

            return type(ours.__name__, (ours,), {"__init__": __init__})

        swaps = {"Scheduler": on_whole_blocks(Sync), "AsyncScheduler": on_whole_blocks(Async)}
        for name, module in list(sys.modules.items()):
            for stock, ours in swaps.items():
                if name.startswith("tests.") and hasattr(module, stock):
                    setattr(module, stock, ours)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.when == "call" or not report.passed:
            self.errors[item.nodeid] = call.excinfo and call.excinfo.exconly()[:200]
        return report


def run(source, manager):
    """Each test's error, or None if it passed."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    subprocess.run([sys.executable, "-P", __file__, manager], cwd=source, env=offline, check=True)
    return json.loads((source / f"{manager}.json").read_text())


def run_here(manager, *options):
    recorder = Recorder(on_kvstate=manager == "kvstate")
    quiet = ["-qq", "--tb=no", "-rN", "--disable-warnings", "-c", os.devnull, "--rootdir=."]
    pytest.main(["--noconftest", *quiet, *FILES, *options], plugins=[recorder])
    Path(f"{manager}.json").write_text(json.dumps(recorder.errors))


def main():
    source = fetch()
    stand_in_for_opt(source)
    stock, ours = run(source, "stock"), run(source, "kvstate")
    passing = [test for test, error in stock.items() if error is None]
    failing = defaultdict(list)
    for test in passing:
        if error := ours.get(test, "it did not run"):
            name = test.split("::")[1]
            cause = next((why for why, starts in CAUSES.items() if name.startswith(starts)), None)
            failing[cause].append(name if cause else f"{name}: {error}")
    num_passed = len(passing) - sum(map(len, failing.values()))
    print(f"Of {len(stock)} tests vLLM passes {len(passing)}, and of those kvstate {num_passed}.")
    for cause, names in failing.items():
        print(f"\n{len(names)}: {cause or 'No known cause.'}", *names, sep="\n    ")
    return None in failing or not passing


if __name__ == "__main__":
    sys.exit(run_here(*sys.argv[1:]) if sys.argv[1:] else main())
