"""The report, used in a real browser."""

import re

import pytest

from kvstate import ReuseScope
from kvstate.inspection import Inspector
from tests.unit.inspection.browser import CHROMIUM, Browser
from tests.unit.inspection.oracle import cached_blocks
from tests.unit.inspection.test_hybrid import CHUNK, FULL, STATES, serve
from tests.unit.inspection.workload import Recorded

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(log):
        with Inspector(log) as inspector:
            inspector.write_report(tmp_path / "page.html")
        browser.open(tmp_path / "page.html")
        return browser

    yield show
    fetched = [notice["request"]["url"] for notice in browser.noticed("Network.requestWillBeSent")]
    assert fetched == [(tmp_path / "page.html").as_uri()]
    assert browser.noticed("Runtime.exceptionThrown") == []
    assert [n for n in browser.noticed("Log.entryAdded") if n["entry"]["level"] == "error"] == []


def test_a_miss_leads_to_its_eviction_and_the_tree_at_that_moment(show, eviction):
    page = show(eviction)
    assert "8.8%" in page.text("#figures")
    assert re.search(r"evicted\s+8\s+14\.0%", page.text("#causes"))
    assert page.run("[...document.querySelectorAll('#occupancy polygon')].length") == 2
    assert "evicted at event 7, for request flood, after 30.0 s" in page.search("request", "again")
    page.run("[...results.querySelectorAll('button')].find((b) => b.innerText === '7').click()")
    assert page.text("#nearby .current").split()[:4] == ["7", "30.000", "Evicted", "flood"]
    painted = """(() => {
        const canvas = document.querySelector('canvas');
        const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        return new Uint32Array(data.buffer).includes(0xff2b48d9);
    })()"""
    assert page.run(painted)  # the colour of what the event removed
    page.slide_to(5)
    assert not page.run(painted)
    assert page.text("#tree-figures").startswith("9 distinct tokens")
    assert "1 contain it" in page.search("request", "flo")


@pytest.mark.parametrize("seed", [0, 3, 5, 7])
def test_the_slider_and_the_block_search_agree_with_the_cache(show, tmp_path, seed):
    work = Recorded(seed, tmp_path / "log").played(60)
    snapshots = dict(work.snapshots)
    work.cache.close()
    page = show(tmp_path / "log")
    for event in work.random.sample(list(snapshots), 12):
        size = snapshots[event].layout.tokens_per_block
        tokens = {
            (group, scope, text[: at + 1])
            for group, scope, text in cached_blocks(snapshots[event])
            for at in range((len(text) - 1) // size * size, len(text))
        }
        page.slide_to(event)
        assert page.text("#tree-figures").startswith(f"{len(tokens)} distinct tokens")
        assert re.match(rf"Holders: {len(snapshots[event].sequences)}\b", page.text("#running"))
    with Inspector(tmp_path / "log") as inspector:
        expected = [event.number for event in inspector.events(block=2, stop=inspector.now + 1)]
    found = re.findall(r"^(\d+)\t", page.search("block", "2"), re.MULTILINE)
    assert list(map(int, found)) == expected[:100]


def test_names_stay_text(show, begin, tmp_path):
    story, name = begin(), "</script><img src=x onerror=alert(1)>$style\u202e"
    story.serve(name, range(9), scope=ReuseScope(name))
    story.serve("next", range(9))
    story.cache.close()
    page = show(story.log.rename(tmp_path / "<img src=y>"))
    shown = name.replace("\u202e", r"\u{202e}")
    assert f"[lora={shown}] by request {shown}" in page.search("request", "next")
    assert shown in page.search("request", name)
    assert page.text("#title") == "<img src=y>"
    assert page.run("document.images.length") == 0


def test_long_lists_are_paged_and_limits_are_told(show, begin, monkeypatch):
    monkeypatch.setattr("kvstate.inspection.report.page.MOST_BLOCK_RANGES", 50)
    page = show(begin(log={"max_bytes": 100_000}).churn(400).log)
    assert "are missing" in page.text("#warnings")
    assert "the page finds blocks in the last" in page.text("#warnings")
    assert page.run("results.querySelectorAll('tr').length") == 1 + 100
    page.run("[...results.querySelectorAll('button')].find((b) => b.innerText === 'next').click()")
    assert "101\N{EN DASH}" in page.text("#results")
    page.slide_to(0)  # its range is what remains
    assert "distinct tokens" in page.text("#tree-figures")
    page.run("byId('event').value = 0; byId('event').dispatchEvent(new Event('input'))")
    assert "The log lacks events 0 to" in page.text("#tree-figures")


def test_an_arena_is_drawn_in_bytes_and_a_missing_state_is_a_cause(show, begin):
    story = begin(num_blocks=None, memory_bytes=32 * CHUNK, groups=(FULL, STATES))
    serve(story, "first", range(22))
    story.cache.resize(16 * CHUNK)
    serve(story, "branch", [*range(14), 91, 92])
    page = show(story.log)
    assert "2.0 KiB" in page.text("#occupancy")
    assert re.search(r"no_state\s+14", page.text("#causes"))


def test_a_log_without_requests_has_a_page(show, begin):
    assert show(begin().log).text("#tree-figures").startswith("0 distinct tokens")
