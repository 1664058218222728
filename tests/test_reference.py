"""The generated reference leaves nothing out. A test of the spec checks that it is fresh."""

import importlib
import re
from pathlib import Path

import pytest

from kvstate import CacheConfig, LogConfig
from specs.reference import api

ROOT = Path(__file__).parent.parent
API = (ROOT / "docs/reference/api.md").read_text()
EVENTS = (ROOT / "docs/reference/events.md").read_text()


def test_every_package_that_exports_names_is_listed_or_internal():
    folders = [ROOT / "kvstate", ROOT / "kvstate/gpu", ROOT / "kvstate/model"]
    exporting = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for folder in folders
        for path in folder.rglob("__init__.py")
        if "__all__" in path.read_text()
    }
    assert exporting - set(api.PACKAGES) == {"kvstate.files", "kvstate.state"}


@pytest.mark.parametrize("package", api.PACKAGES)
def test_every_public_name_has_a_heading_or_a_row(package):
    found = re.findall(r"^(?:### |\| `(?:\w+\.)*)(\w+)", API + EVENTS, re.M)
    assert set(importlib.import_module(package).__all__) - {*found, "EVENT_TYPES", "Event"} == set()


@pytest.mark.parametrize("settings", [CacheConfig, LogConfig])
def test_every_setting_has_a_meaning(settings):
    section = API.partition(f"### {settings.__name__}\n")[2].partition("###")[0]
    assert re.findall(r"^\| `(\w+)` .*\. \|$", section, re.M) == list(settings.model_fields)


def test_every_class_and_function_is_described():
    assert re.findall(r"^###+ (.+)\n\n(?:```py\n[^`]*```\n\n)?[#|]", API, re.M) == []
