"""The report, used in a real browser."""

import base64
import re
import zlib
from datetime import UTC, datetime

import pytest

from kvstate import ReuseScope
from kvstate.inspection import Inspector
from kvstate.inspection.views.details import of_holdings
from kvstate.inspection.views.parts import size
from tests.tiny_tokenizer import save_tiny_tokenizer
from tests.unit.inspection.browser import CHROMIUM, Browser
from tests.unit.inspection.test_hybrid import CHUNK, FULL, STATES, serve
from tests.unit.inspection.test_random import IS_LONG
from tests.unit.inspection.workload import Recorded, RecordedHybrid

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(log, view="", tokenizer=None, **options):
        with Inspector(log, tokenizer=tokenizer) as inspector:
            inspector.write_report(tmp_path / "page.html", **options)
        browser.open(tmp_path / "page.html", view)
        return browser

    yield show
    fetched = [notice["request"]["url"] for notice in browser.noticed("Network.requestWillBeSent")]
    assert fetched == [(tmp_path / "page.html").as_uri()]
    assert browser.noticed("Runtime.exceptionThrown") == []
    assert [n for n in browser.noticed("Log.entryAdded") if n["entry"]["level"] == "error"] == []


@pytest.fixture
def nine_thirty(monkeypatch):
    monkeypatch.setattr("time.time", datetime(2026, 12, 1, 9, 30, tzinfo=UTC).timestamp)


def point_at(page, chart, clock):
    """The pixel of a time of day on a chart."""
    left, top, _, _ = page.box(chart)
    return left + page.run(f"report.charts[0].x(Date.parse('2026-12-01T{clock}Z'))"), top + 80


def test_a_miss_leads_to_its_eviction_and_the_tree_at_that_moment(nine_thirty, show, eviction):
    page = show(eviction)
    assert "8.8%" in page.text("#figures")
    assert ["evicted", "8", "14.0%", "evicted for lack of room"] in page.rows("#causes")
    page.click("#missed a", "again")
    assert page.rows("#results")[0][2].startswith("evicted at event 7, for request flood, after 30")
    page.click("#results td:last-child a", "7")
    assert page.text("#nearby .current").split()[:4] == ["7", "09:30:30.000", "Evicted", "flood"]
    assert page.run("document.querySelector('#tree .removed').title") == "removed: tokens 0\u20138"
    for event, kind in ((3, "held"), (5, "idle")):
        page.enter("event", event)
        assert f"3 {kind}" in page.text("#tree-figures")
        assert page.run("tree.querySelector('.held') !== null") == (kind == "held")


def test_the_peak_leads_to_the_holder_that_has_the_pool(nine_thirty, show, begin):
    story = begin(num_blocks=1600)
    for number in range(14):
        story.cache.admit([number], request_id=f"small-{number}")
    story.now = 100
    hog = story.cache.admit(range(100, 6100), request_id="hog")
    story.now = 130
    story.cache.release(hog)
    story.now = 200
    story.serve("last", [99])
    page = show(story.log)
    for kind in ("Pressed", "Released"):
        page.mouse(kind, *point_at(page, "#occupancy", "09:31:42"))
    assert "hog holds the most: 1,500 of 1,514" in page.text("#largest")
    page.click("#largest a", "All holders")
    assert page.rows("#holders")[0][:3] == ["hog", "1,500", "1,500"]
    page.click("#holders th a", "age")
    assert page.rows("#holders")[0][:4] == ["small-0", "1", "1", "100.0 s"]


def test_a_period_filters_everything_and_its_address_can_be_shared(
    nine_thirty, show, flood, tmp_path
):
    page = show(flood, show_salts=True)
    whole = page.text("main")
    page.mouse("Moved", *point_at(page, "#hits", "09:30:11"))
    assert re.search(r"09:30:10.09:30:12\s+1 request\s+reused 87.5%", page.text("#hits .tip"))
    for kind, clock in (("Pressed", "09:30:23"), ("Moved", "09:30:41"), ("Released", "09:30:41")):
        page.mouse(kind, *point_at(page, "#hits", clock))
    assert "09:30:22\u201309:30:40" in page.text("#filters")
    assert page.run("document.querySelectorAll('.selection').length") == 2
    assert [row[:2] for row in page.rows("#causes")][:2] == [["never_seen", "14"], ["evicted", "7"]]
    assert page.rows("#missed")[0][:2] == ["quiet-40", "7"]
    assert page.rows("#evictors") == [["noisy-23", "7", "1", "salt=noisy-secret"]]
    assert page.rows("#pairs")[0] == ["salt=noisy-secret", "lora=legal salt=quiet-secret", "2", "7"]
    page.click("#scopes a", "noisy")
    assert (page.rows("#missed"), len(page.rows("#tree"))) == ([], 2)
    page.click("#filters a", "Zoom in")
    page.mouse("Moved", 0, 0)
    found, view = page.text("main"), page.run("location.hash")
    for _ in range(3):
        page.back()
    assert page.text("main") == whole != found
    page.open(tmp_path / "page.html", view)
    assert page.text("main") == found


def test_hours_without_requests_are_a_gap(nine_thirty, show, begin):
    story = begin(num_blocks=64).churn(100)
    story.now += 3 * 3600
    story.cache.clear()
    page = show(story.churn(100).log)

    def painted(clock):
        place = "{}, {}".format(*point_at(page, "#hits", clock))
        return page.run(f"document.elementsFromPoint({place}).some((node) => node.dataset.name)")

    clocks = ("09:31:00", "09:35:00", "11:00:00", "12:30:30", "12:32:30")
    assert list(map(painted, clocks)) == [True, False, False, False, True]
    page.mouse("Moved", *point_at(page, "#hits", "11:00:30"))
    assert "no requests" in page.text("#hits .tip")


@pytest.mark.parametrize("seed", range(40) if IS_LONG else [0, 2, 5])
def test_the_page_agrees_with_the_commands(show, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("kvstate.inspection.report.chapters.LEAST_EVENTS", 40)
    work = (RecordedHybrid if seed % 4 > 1 else Recorded)(seed, tmp_path / "log").played(60)
    work.cache.close()
    page = show(tmp_path / "log")
    with Inspector(tmp_path / "log") as inspector:
        for event in work.random.sample(range(inspector.now), 20 if IS_LONG else 8):
            page.run(f"report.go({{ at: {event}, start: {event // 2}, stop: {event + 1} }})")
            check_moment(page, inspector, event)
            summary = inspector.summary(start=event // 2, stop=event + 1)
            causes = {row[0]: int(row[1]) for row in page.rows("#causes")}
            assert causes == {cause: count for cause, count in summary.misses.items() if count}
        page.search(" block 2 ")
        for number, groups in enumerate(inspector.reader.header.layout.spaces):
            events = inspector.events(block=2, stop=inspector.now + 1)
            found = page.rows(f"[data-grid=block{number}]")
            assert [int(row[0]) for row in found] == [
                e.number for e in events if e.group in groups
            ][:20]


def check_moment(page, inspector, event):
    held, runs = inspector.holders(event), inspector.tree(event).runs
    assert page.text("#holders-figures").split(" sequence")[0] in next(of_holdings(held, 0))
    rows = [
        (int(row[-1]), int(row[1]), row[3 if held.num_bytes else 2])
        for row in page.rows("#holders")
    ]
    assert (
        rows
        == [
            (
                h.sequence,
                h.num_blocks,
                size(h.num_unshared_bytes) if held.num_bytes else str(h.num_unshared_blocks),
            )
            for h in held.largest_first().holders
        ][:10]
    )
    trees = [group.tree for group in inspector._state_at(event).groups]
    num_held = sum(sum(tree.num_cached) - sum(tree.num_idle) for tree in trees)
    cached = sum(len(run.blocks) for run in runs)
    assert re.match(rf"{cached} cached block.*: {num_held} held", page.text("#tree-figures"))


def test_each_tenant_s_branch_has_its_own_request_and_no_salt_is_in_the_file(show, begin, tmp_path):
    story = begin(num_blocks=256)
    for number in range(40):
        story.serve(f"r{number}", range(8), scope=ReuseScope(salt=f"secret-{number}"))
    page = show(story.log)
    page.click("#tree a", "next")
    assert [row[:2] for row in page.rows("#tree")] == [[f"r{n}", "2"] for n in range(25, 40)]
    assert re.search(r"first \[salt=#\w{8}\] by request r0", page.search("r1"))
    parts = re.findall(r'id="part-\w+">([^<]*)', (tmp_path / "page.html").read_text())
    data = b"".join(zlib.decompress(base64.b64decode(part)) for part in parts)
    assert (b"r39" in data, b"secret" in data) == (True, False)


def test_search_and_the_event_box_take_what_people_type(show, begin):
    story = begin(groups=[{}, {"num_blocks": 4}])
    story.serve("first", range(8))
    story.serve(5, range(4))
    page = show(story.log)
    assert page.search("  first ").startswith("Request first")
    assert "1 contain it" in page.search("IRS")
    headings = re.findall(r"^(?:Request|Block).*", page.search("5"), re.MULTILINE)
    assert headings[0].startswith("Request 5:")
    assert headings[1:] == [
        "Block 5 of group 0: 0 events",
        "Block 5 of group 1 is out of range: the ids are 0 to 3.",
    ]
    for typed, is_refused in (("99999", True), ("007", False), ("x", True)):
        page.enter("event", typed)
        assert page.run("byId('event').value") == typed
        assert bool(page.text("#event-error")) == is_refused
    assert page.run("location.hash").endswith("at=7")


def test_the_keyboard_reaches_everything_and_keeps_its_place(show, begin):
    page = show(begin().churn(60).log)

    def focused():
        return page.run("document.activeElement.id || document.activeElement.innerText")

    stops = []
    while "slider" not in stops:
        page.press("Tab")
        stops.append(focused())
        assert len(stops) < 20
    page.press("Home")
    assert (focused(), page.run("location.hash")) == ("slider", "#at=0")
    page.run("byId('hits').focus()")
    for key in ("Home", "ArrowRight", "Enter"):
        page.press(key)
    assert (focused(), "start=" in page.run("location.hash")) == ("hits", True)
    page.press("Escape")
    page.run("document.querySelector('#missed a').focus()")
    page.press("Enter")  # sorts by the request
    assert focused() == "request"
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.press(key)
    assert (focused(), page.text("#results h3").split(":")[0]) == ("found", "Request r11")


def test_a_phone_has_readable_labels_and_one_line_for_an_id(show, begin, browser):
    story = begin().churn(20)
    story.cache.admit([1], request_id="chatcmpl-0da8eed9-7801-6657-253f-4e5fb8e74e98")
    page = show(story.log)
    browser.resize(390, 800)
    try:
        page.run("new Promise(requestAnimationFrame)")
        page.settle()
        assert page.run("document.documentElement.scrollWidth") <= 390
        assert page.box("#hits svg")[2] < 390
        assert page.box("#hits text")[3] >= 12
        assert page.box("#holders td", "chatcmpl")[3] < 30
    finally:
        browser.resize(1280, 1100)


def test_names_and_prompts_stay_text(show, begin, tmp_path):
    story, name = begin(num_blocks=64), "</script><img src=x onerror=alert(1)>$style\u202e"
    tokenizer, family = (
        save_tiny_tokenizer(tmp_path / "t"),
        "\u05e9\u05dd \U0001f469\u200d\U0001f467",
    )
    story.serve(name, range(9), scope=ReuseScope(name))
    story.serve("next", range(9))
    for request, stamp in (("a", "<img src=1>"), (family, "\u202e<img src=2>")):
        story.serve(request, tokenizer.encode(f"Now: {stamp}. Answer in rhyme, please."))
    story.cache.close()
    page = show(story.log.rename(tmp_path / "<img src=y>"), tokenizer=tokenizer)
    shown = name.replace("\u202e", r"\u{202e}")
    assert f"[lora={shown}] by request {shown}" in page.search("next")
    assert shown in page.search(name)
    assert page.search(family).startswith(f"Request {family}:")
    assert page.text("#results h3 bdi") == family
    for section in ("#results", "#breaks", "#tree"):
        assert r"Now: \u{202e}<img src=2>" in page.text(section)
    assert page.text("#title") == "<img src=y>"
    assert page.run("document.images.length") == 0


def test_limits_are_told_and_a_bad_address_is_harmless(show, begin, monkeypatch):
    monkeypatch.setattr("kvstate.inspection.report.events.MOST_BLOCK_RANGES", 50)
    story = begin(log={"max_bytes": 100_000}, num_blocks=12)
    story.cache.commit(story.cache.admit(range(900, 908), request_id="ancient"))
    page = show(story.churn(400).log, "#start=9e9&stop=1&scope=7&cause=x&tree.page=-1&from=%")
    assert "are missing" in page.text("#warnings")
    assert "the page finds blocks in the last" in page.text("#warnings")
    page.enter("event", page.run("slider.min"))
    assert page.rows("#holders")[0][:2] == ["ancient", "2"]
    assert "2 held" in page.text("#tree-figures")
    page.enter("event", 0)
    assert "The log lacks events 0 to" in page.text("#tree-figures")


def test_an_arena_is_told_in_bytes_and_a_missing_state_is_a_cause(show, begin):
    story = begin(num_blocks=None, memory_bytes=32 * CHUNK, groups=(FULL, STATES))
    serve(story, "first", range(22))
    story.cache.resize(16 * CHUNK)
    story.cache.admit([*range(14), 91, 92], request_id="branch")
    page = show(story.log)
    assert "2.0 KiB" in page.text("#occupancy")
    assert page.text("#holders-figures").startswith("128 B of 1.0 KiB held")
    assert ["no_state", "14"] in [row[:2] for row in page.rows("#causes")]


def test_a_log_without_requests_has_a_page(show, begin):
    assert show(begin().log).text("#tree-figures").startswith("0 cached blocks")
