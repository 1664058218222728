"""What 0.1.0 offered may grow, and never break."""

import json

import pytest

import kvstate
from tests.compat import outputs, surface

RELEASED = json.loads((outputs.FIXTURES / "0.1.0" / "surface.json").read_text())
KEYS = json.loads((outputs.FIXTURES / "0.1.0" / "keys.json").read_text())


def test_every_name_signature_default_and_flag_is_kept():
    assert surface.breaks(RELEASED, surface.describe() | surface.describe_commands()) == []


@pytest.mark.parametrize("command", outputs.COMMANDS)
def test_every_json_key_is_kept(command, tmp_path):
    assert KEYS[command]
    assert set(KEYS[command]) - set(outputs.keys_of(command, tmp_path)) == set()


def test_every_metric_is_kept():
    assert set(KEYS["metrics"]) - set(outputs.metric_names()) == set()


@pytest.mark.parametrize(
    ("replay", "complaint"),
    [
        (lambda log, until=None, strict=False, *, more=0: 0, None),
        (lambda path, until=None: 0, "log is gone"),
        (lambda log, until=-1: 0, "the default of until was None, and is -1"),
        (lambda log, until: 0, "the default of until"),
        (lambda log, *, until=None: 0, "until is no longer argument 1"),
        (lambda log, strict=False, until=None: 0, "until is no longer argument 1"),
        (lambda log, /, until=None: 0, "log can no longer be given by name"),
        (lambda log, until=None, *, strict: 0, "strict is new and has no default"),
        (3, "is called in another way"),
    ],
)
def test_a_changed_call_is_noticed(monkeypatch, replay, complaint):
    monkeypatch.setattr(kvstate, "replay", replay)
    found = surface.breaks(
        {"kvstate.replay": RELEASED["kvstate.replay"]}, surface.describe(["kvstate"])
    )
    assert complaint in found[0] if complaint else not found


def test_a_lost_name_member_base_or_flag_is_noticed(monkeypatch):
    owner = next(base for base in kvstate.KVCacheManager.__mro__ if "flush" in vars(base))
    monkeypatch.delattr(owner, "flush")
    monkeypatch.setattr(kvstate, "__all__", [name for name in kvstate.__all__ if name != "replay"])
    monkeypatch.setattr(kvstate, "InvalidTokens", kvstate.CacheClosed)
    now = surface.describe() | surface.describe_commands()
    now["kvstate verify"]["signature"].remove(["--follow", "KEYWORD_ONLY", "False"])
    assert set(surface.breaks(RELEASED, now)) >= {
        "kvstate.KVCacheManager.flush is gone",
        "kvstate.replay is gone",
        "kvstate.InvalidTokens has lost the base ValueError",
        "kvstate verify: --follow is gone",
    }
