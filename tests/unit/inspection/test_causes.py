"""One small story for each cause, with the answer written out."""

from collections import Counter

import pytest

from kvstate import AttentionGroup, Media, ReuseScope
from kvstate.errors import InvalidArgument
from kvstate.inspection import Inspector
from kvstate.inspection.index import miss_causes
from kvstate.inspection.questions import timelines


def why(log, request):
    with Inspector(log) as inspector:
        misses = inspector.why(request).misses
    assert misses[-1].cause == "last_token"
    return [(miss.start, miss.end, miss.cause, miss.request) for miss in misses[:-1]]


def test_an_eviction_is_named_with_its_request_and_idle_time(eviction):
    with Inspector(eviction) as inspector:
        (evicted,) = inspector.events(kinds=["Evicted"], request="flood")
        miss, _ = inspector.why("again").misses
    assert (miss.start, miss.end, miss.event) == (0, 8, evicted.number)
    assert str(miss) == f"evicted at event {evicted.number}, for request flood, after 30.0 s idle"


def test_new_tokens_differ_only_where_another_prompt_went_on(begin):
    story = begin()
    story.serve("a", range(8))
    story.serve("longer", range(12))
    story.serve("changed", [0, 1, 2, 3, 4, 5, 99, 7, 8])
    assert why(story.log, "a") == [(0, 7, "never_seen", None)]
    assert why(story.log, "longer") == [(8, 11, "never_seen", None)]
    assert why(story.log, "changed") == [(6, 8, "differs", "a")]


def test_long_prompts_are_compared_to_the_token(begin):
    story = begin(num_blocks=64, tokens_per_block=256)
    story.serve("long", range(9000))
    story.serve("changed", [*range(7001), 0, 0, 0])
    assert why(story.log, "changed") == [(7001, 7003, "differs", "long")]


def test_another_image_differs_at_its_first_token(begin):
    story = begin()
    story.serve("cat", range(12), media=[Media(6, 9, b"cat")])
    story.serve("dog", range(12), media=[Media(6, 9, b"dog")])
    assert why(story.log, "dog") == [(4, 6, "partial_block", None), (6, 11, "differs", "cat")]


def test_another_salt_is_named(begin):
    story = begin()
    story.serve("theirs", range(8), scope=ReuseScope(salt="x"))
    story.serve("ours", range(10), scope=ReuseScope(salt="y"))
    assert why(story.log, "ours") == [(0, 8, "other_scope", "theirs"), (8, 9, "never_seen", None)]
    with Inspector(story.log) as inspector:
        assert inspector.why("ours").misses[0].scope == ReuseScope(salt="x")


def test_uncommitted_tokens_become_unstored_when_their_request_ends(begin):
    story = begin()
    slow = story.cache.admit(list(range(9)), request_id="slow")
    story.cache.commit(slow, 4)
    story.serve("early", range(9), store=False)
    with Inspector(story.log) as inspector:
        assert inspector.why_prompt(range(9)).misses[0].cause == "not_committed"
    story.cache.release(slow)
    story.serve("late", range(9))
    assert why(story.log, "early") == [(4, 8, "not_committed", "slow")]
    assert why(story.log, "late") == [(4, 8, "not_stored", "early")]


def test_a_branch_from_the_middle_misses_behind_the_window(begin):
    story = begin(num_blocks=32, groups=[AttentionGroup(), AttentionGroup(window=4, num_blocks=6)])
    story.serve("long", range(20))
    story.serve("other", range(100, 116))
    story.serve("branch", [*range(8), 99])
    assert why(story.log, "branch") == [(4, 8, "window", "other")]


def test_drops_take_overs_and_remainders(begin):
    story = begin(num_blocks=2)  # no room for a copy
    story.serve("a", range(8))
    story.serve("taker", [0, 1, 2, 3, 4, 99])
    story.serve("robbed", range(8))
    story.cache.clear()
    story.serve("cleared", range(8))
    assert why(story.log, "robbed") == [(5, 7, "taken_over", "taker")]
    assert why(story.log, "cleared") == [(0, 7, "dropped", None)]
    whole = begin(partial_reuse=False)
    whole.serve("a", range(7))
    whole.serve("b", range(7))
    assert why(whole.log, "b") == [(4, 6, "partial_block", None)]


def test_a_request_that_was_admitted_twice_has_two_answers(begin):
    story = begin()
    story.serve(7, range(8))
    story.serve(7, range(8))
    with Inspector(story.log) as inspector:
        first, second = inspector.request(7).explanations
        assert (first.num_reused_tokens, second.num_reused_tokens) == (0, 7)
        assert inspector.why(7).event == second.event
        assert inspector.why("7", at=second.event - 1).event == first.event
        with pytest.raises(InvalidArgument, match="not admitted until event 1"):
            inspector.why(7, at=0)


def test_now_is_before_close_and_close_releases_nobody(eviction):
    with Inspector(eviction) as inspector:
        closing = next(event for event in inspector.events() if event.reason == "close")
        assert inspector.now == closing.number - 1
        assert inspector.tree().runs
        assert not inspector.tree(inspector.reader.last_event).runs
        (holder,) = inspector.holders().holders
        assert (holder.request, holder.age_seconds, holder.released_at) == ("again", 5.0, None)
        assert not inspector.request("again").is_released


def test_a_scope_s_events_include_the_eviction_of_its_blocks(begin):
    story = begin()
    story.serve("tenant", range(8), scope=ReuseScope(salt="x"))
    story.serve("flood", range(100, 132))
    with Inspector(story.log) as inspector:
        events = list(inspector.events(scope=ReuseScope(salt="x")))
    assert [(event.kind, event.request) for event in events] == [
        *((kind, "tenant") for kind in ("Admitted", "Allocated", "Stored", "Released", "Finished")),
        ("Evicted", "flood"),
    ]


def test_the_periods_and_ranges_of_a_summary_add_up(begin):
    with Inspector(begin().churn(30).log) as inspector:
        whole = inspector.summary(periods=4)
        early, late = inspector.summary(stop=88), inspector.summary(start=88)
    assert [period.requests for period in whole.periods] == [7, 8, 7, 8]
    assert whole.misses["evicted"] == 23 * 7
    for parts in (whole.periods, (early, late)):
        assert {c: sum(part.misses[c] for part in parts) for c in whole.misses} == whole.misses
    assert late.cached_before == early.cached_after == 8
    assert whole.occupancy[0].peak_held == 2


def test_leaked_requests_are_not_visited_for_each_later_one(begin, monkeypatch):
    story, calls = begin(num_blocks=400), Counter()
    for number in range(100):
        prompt = [0] * 4 + [number + 1] * 4
        story.serve("tenant", prompt, scope=ReuseScope(salt="x"))
        story.cache.commit(story.cache.admit(prompt))

    def count_calls(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.update([name]) or real(*args))

    count_calls(miss_causes, "_common_length")
    count_calls(timelines, "has_block")
    with Inspector(story.log) as inspector:
        assert inspector.summary().requests == 200
        assert inspector.block(2)[-1].num_holders == 100
    assert calls.total() < 500
