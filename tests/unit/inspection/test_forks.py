"""Telling a short change from new text, and ranking the places where prompts change."""

import random

import pytest

from kvstate import Media, ReuseScope
from kvstate.inspection import Inspector
from tests.tiny_tokenizer import save_tiny_tokenizer
from tests.unit.inspection.test_causes import why

BOS = [1]


def text(seed, length):
    return random.Random(seed).choices(range(1000, 50_000), k=length)


@pytest.fixture
def story(begin):
    return begin(num_blocks=4096, tokens_per_block=16)


def divergence(log, request):
    with Inspector(log) as inspector:
        found = inspector.why(request).divergence
    return found and (found.at, found.request, found.num_matching_tokens)


@pytest.mark.parametrize("shared", [BOS, text("template", 40)], ids=["bos", "template"])
def test_a_timestamp_differs_and_a_new_prompt_is_new(story, shared):
    story.serve("first", [*shared, 2, *text("system", 500)])
    story.serve("timestamp", [*shared, 3, *text("system", 500), *text("question", 50)])
    story.serve("unrelated", [*shared, 4, *text("other", 500)])
    at = len(shared)
    assert why(story.log, "timestamp") == [
        (at, at + 501, "differs", "first"),
        (at + 501, at + 550, "never_seen", None),
    ]
    assert why(story.log, "unrelated") == [(at, at + 500, "never_seen", None)]
    assert divergence(story.log, "timestamp") == (at, "first", 500)
    assert divergence(story.log, "unrelated") == (at, "first", 0)
    with Inspector(story.log) as inspector:
        asked = inspector.why_prompt([*shared, 5, *text("system", 500)])
    assert asked.divergence.num_matching_tokens == 499


@pytest.mark.parametrize("seed", range(6))
def test_the_count_is_what_the_cache_would_serve_without_the_changes(story, seed):
    """Changes of any length, at the very start too, among unrelated prompts."""
    pick, head = random.Random(seed), text("head", seed % 3 * 10)
    parts = [text(part, pick.randint(150, 400)) for part in range(pick.randint(1, 3))]

    def stamped():
        stamps = (text(pick.random(), pick.randint(1, 60)) for _ in parts)
        return head + [token for stamp, part in zip(stamps, parts) for token in stamp + part]

    for number in range(20):
        story.serve(f"noise{number}", head + text(f"noise{number}", 100))
        if number == 5:
            story.serve("old", stamped())
    story.serve("new", [*stamped(), 7])
    assert divergence(story.log, "new") == (len(head), "old", sum(map(len, parts)))


def test_a_chat_loses_its_own_history_and_its_answers(story):
    chats = {name: text("system", 200) + text(name, 300) for name in "abc"}
    for stamp, name in enumerate(chats, 2):
        sequence = story.cache.admit([*BOS, stamp, *chats[name]], request_id=name)
        story.cache.commit(sequence)
        story.cache.extend(sequence, text(name * 2, 100))
        story.cache.commit(sequence)
        story.cache.release(sequence)
    story.serve("next", [*BOS, 9, *chats["b"], *text("bb", 100), *text("more", 30)])
    assert divergence(story.log, "next") == (1, "b", 600)


def test_closing_words_another_image_and_another_tenant_would_not_have_matched(story):
    for name in "ab":
        story.serve(name, BOS + text(name, 200) + text("closing", 20))
        story.serve(f"image {name}", [2] + [9] * 600, media=[Media(1, 590, name.encode())])
    story.serve("tenant", [*BOS, 7, *text("a", 200)], scope=ReuseScope(salt="x"))
    for name in ("b", "image b", "tenant"):
        assert [cause for _, _, cause, _ in why(story.log, name)][-1] == "never_seen"
    with Inspector(story.log) as inspector:
        assert inspector.summary().breaks == ()


def test_places_are_ranked_by_what_would_have_matched(story):
    for second in range(95, 125):
        clock = [10 + digit for digit in divmod(second, 10)]
        story.serve(f"long{second}", [*BOS, 2, *clock, *text("long", 400), *text(second, 40)])
        story.serve(f"short{second}", [*BOS, 3, *clock, *text("short", 50), *text(-second, 40)])
        story.serve(f"new{second}", BOS + text(second + 0.5, 900))
        story.serve("again", [*BOS, 2, 1000 + second, *text("long", 400)], counted=False)
    with Inspector(story.log) as inspector:
        long, short = inspector.summary().breaks
        late = inspector.summary(start=inspector.why("long124").event).breaks
    assert (long.first_token, long.last_token, long.requests, short.requests) == (2, 3, 29, 29)
    assert 29 * 400 <= long.num_matching_tokens <= 29 * 401
    assert 29 * 50 <= short.num_matching_tokens <= 29 * 51
    assert [place.request for place in late] == ["long124", "short124"]


def test_a_redacted_log_does_not_claim_that_nothing_would_have_matched(begin):
    story = begin(log={"redact": True}, num_blocks=64)
    for stamp in (2, 3):
        story.serve(stamp, [*BOS, stamp, *text("system", 50)])
    assert why(story.log, 3) == [(1, 51, "differs", "2")]
    assert divergence(story.log, 3) == (1, "2", None)


@pytest.mark.parametrize("kv_lookahead", [0, 1])
def test_a_tokenizer_shows_the_text_and_it_stays_text(begin, run_cli, tmp_path, kv_lookahead):
    story = begin(num_blocks=64, tokens_per_block=16, kv_lookahead=kv_lookahead)
    encode = save_tiny_tokenizer(folder := tmp_path / "tokenizer").encode
    for name, face in (("a", "\N{GRINNING FACE}"), ("b", "\N{WINKING FACE}")):
        story.serve(name, encode(f"Dear reader, mood {face}\x1b[2J\n. Answer in rhyme, please."))
    for command in (["why", "b"], ["request", "b"], ["tree"], ["summary"], ["watch", "--once"]):
        status, out, err = run_cli(command[0], story.log, *command[1:], "--tokenizer", folder)
        assert (status, err) == (0, "")
        for face in ("\N{GRINNING FACE}", "\N{WINKING FACE}"):
            assert rf"'{face}\x1b[2J\n" in out
        assert " mood '" in out
        assert "\x1b" not in out


def test_a_wrong_tokenizer_is_named_and_a_redacted_log_refuses_one(begin, run_cli, tmp_path):
    save_tiny_tokenizer(folder := tmp_path / "tokenizer")
    story = begin().churn(4)
    _, out, err = run_cli("tree", story.log, "--tokenizer", folder)
    assert ("<300><301>" in out, "the tokenizer lacks" in err) == (True, True)
    status, _, err = run_cli("tree", begin(log={"redact": True}).log, "--tokenizer", folder)
    assert (status, "no text to show" in err) == (2, True)
