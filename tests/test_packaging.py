"""What users install is whole, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENGINE = """
import gpu, model
import kvstate, kvstate.gpu, kvstate.model
assert (gpu.OWNER, model.OWNER) == ("engine", "engine")
with kvstate.KVCacheManager(kvstate.CacheConfig(num_blocks=4), log="run.kvlog") as cache:
    cache.commit(cache.admit([1, 2, 3]))
    print(cache.match([1, 2, 3, 4]), kvstate.model.__file__)
"""
RUN_EACH = """
import runpy, sys
for path in sys.argv[1:]:
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
    print("finished example")
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, from a copy of the checkout."""
    source = tmp_path_factory.mktemp("source") / "kvstate"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    (path,) = source.glob("dist/*.whl")
    return path


def test_the_wheel_has_every_source_file_and_only_one_top_level_name(wheel):
    expected = {
        (Path("" if folder == "kvstate" else "kvstate") / path.relative_to(ROOT)).as_posix()
        for folder in ("kvstate", "gpu", "model")
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == expected
    assert "kvstate/py.typed" in names


@pytest.fixture
def python(wheel, tmp_path):
    """Runs the interpreter on the wheel, in a folder that has an engine's own modules."""
    site, engine = tmp_path / "site", tmp_path / "engine"
    zipfile.ZipFile(wheel).extractall(site)
    engine.mkdir()
    for name in ("model", "gpu"):
        (engine / f"{name}.py").write_text('OWNER = "engine"')
    environment = {**os.environ, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    return lambda *arguments: subprocess.check_output(
        [sys.executable, *arguments], cwd=engine, env=environment, text=True
    )


def test_the_wheel_runs_beside_an_engines_own_modules(python, tmp_path):
    assert python("-c", ENGINE).split() == ["3", str(tmp_path / "site/kvstate/model/__init__.py")]
    assert '"events"' in python("-m", "kvstate", "verify", "run.kvlog", "--json")


def test_the_examples_run_from_the_wheel_without_arguments(python):
    paths = ROOT.glob("docs/examples/*.py")  # the long one has a short test of its own
    examples = sorted(str(path) for path in paths if path.stem != "stored_catalogue")
    assert python("-c", RUN_EACH, *examples).count("finished example") == len(examples) >= 4
