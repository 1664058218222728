from contextlib import closing

import pytest

from tests.helpers import make_cache
from tests.unit.router.peers import Peers


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    """Keep publishers' sequence files out of the real home directory."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def peers():
    with closing(Peers()) as sockets:
        yield sockets


@pytest.fixture
def cache():
    with make_cache() as manager:
        yield manager
