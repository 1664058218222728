"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "specs" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run_page(path):
    code = re.findall(r"^```python\n(.*?)^```", path.read_text(), re.S | re.M)
    assert code
    exec(compile("\n".join(code), path.name, "exec"), {})


def test_the_readme_runs(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "README.md")
    status, out, _ = run_cli("why", "run.kvlog", "second")
    assert status == 0
    assert "differs" in out


@pytest.mark.parametrize(
    "name",
    [
        "architecture",
        "extending",
        "hybrid",
        "engine",
        "log",
        "pool",
        "queue",
        "stores",
        "tenants",
        "transfers",
        pytest.param("transformers", marks=pytest.mark.slow),
    ],
)
def test_a_guide_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(next(ROOT.glob(f"docs/*/{name}.md")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"({page.relative_to(ROOT)})" not in readme] == []
