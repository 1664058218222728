"""These tests need the environment that `make vllm-test` builds. Elsewhere they are left out."""

import os
from importlib.util import find_spec

import pytest

from tests.vllm.server import PRIVATE

if find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(PRIVATE)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with each of the tiny models."""
    from tests.vllm.models import save_all

    return save_all(tmp_path_factory.mktemp("models"))
