"""Every page's examples run, and its links lead somewhere.

A page's `python` fences run as one program in an empty folder. Then the `$ kvstate` lines of its
`console` fences run there. Such a line may end in `> FILE`, or in `# exits with 1`.
"""

import re
import runpy
import shlex
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("specs/*.md"), *ROOT.glob("docs/**/*.md")])
SLOW = {"docs/guides/transformers.md"}  # downloads a model
NEEDS_VLLM = {"docs/guides/vllm.md"}  # tests/vllm runs its example


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def fences(page, language):
    return [token for token in parse(page) if token.type == "fence" and token.info == language]


def program_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    program = ""
    for fence in fences(page, "python"):
        program += "\n" * (fence.map[0] + 1 - program.count("\n")) + fence.content
    return program


def commands_of(page):
    text = "".join(fence.content for fence in fences(page, "console")).replace("\\\n", " ")
    return re.findall(r"^\$ kvstate (.*)", text, re.M)


def anchors_of(page):
    """As GitHub makes them. `make docs` checks those of the site."""
    tokens = parse(page)
    headings = [text for tag, text in pairwise(tokens) if tag.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    parts = [part for token in parse(page) for part in token.children or ()]
    links = [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]
    anchors, broken = {}, []
    for link in links:
        scheme, _, path, _, anchor = urlsplit(unquote(link))
        target = page.parent / path if path else page
        if target not in anchors and target.is_file() and target.suffix == ".md":
            anchors[target] = anchors_of(target)
        if not scheme and not (anchor in anchors.get(target, ()) if anchor else target.exists()):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (name_of(page) in SLOW))
        for page in PAGES
        if name_of(page) not in NEEDS_VLLM and (program_of(page) or commands_of(page))
    ],
    ids=name_of,
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys, run_cli):
    script, folder = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(program_of(page))
    folder.mkdir()
    monkeypatch.chdir(folder)
    runpy.run_path(str(script), run_name="__main__")
    capsys.readouterr()
    for line in commands_of(page):
        words = shlex.split(line, comments=True)
        arguments, file = (words[:-2], words[-1]) if ">" in words else (words, None)
        status, out, errors = run_cli(*arguments)
        assert status == int(line.endswith("# exits with 1")), f"kvstate {line}\n{errors}"
        if file:
            Path(file).write_text(out)


def test_every_guide_has_an_example_that_runs():
    guides = [page for page in PAGES if page.parent.name == "guides"]
    bare = {name_of(page) for page in guides if not (program_of(page) or commands_of(page))}
    assert guides
    assert bare - NEEDS_VLLM == set()


def test_the_index_leads_to_every_page():
    docs = ROOT / "docs"
    index = (docs / "index.md").read_text()
    pages = [page.relative_to(docs) for page in PAGES if docs in page.parents]
    assert [str(page) for page in pages if f"]({page})" not in index] == ["index.md"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("## The `pool`'s size\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-pools-size", "#title", "https://example.org/a#b"]
    bad = ["gone.md", "gone.md#title", "other.md#title", "other.md#comment", "#the-pools-size"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(page) == bad
