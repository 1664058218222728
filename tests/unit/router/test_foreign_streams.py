"""The mirror is exact or says that it is not, and the audit proves nothing, on healthy streams."""

from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstate import Media, ReuseScope
from kvstate.router import Mirror
from tests.unit.audit.captures import audit, batches
from tests.unit.router.engine import Engine, Habits, Layers, Request
from tests.unit.router.peers import batch

FULL, WIDE = Layers("full_attention", 2), Layers("full_attention", 4)
WINDOW, MAMBA = Layers("sliding_window", 2, 4), Layers("mamba", 2)
SCOPES = [ReuseScope()] * 3 + [ReuseScope(salt="x"), ReuseScope(lora="x"), ReuseScope("x", "y")]
IMAGES = [None] * 5 + [Media(1, 2, b"p"), Media(1, 4, b"p"), Media(1, 4, b"q"), Media(2, 4, b"p")]
LAYOUTS = [(FULL,), (WINDOW,), (FULL, WINDOW), (WINDOW, FULL), (WIDE, WINDOW), (FULL, MAMBA)]

any_habits = st.builds(
    Habits,
    groups=st.sampled_from([*LAYOUTS, (WIDE, Layers("mamba", 4))]),
    lookahead=st.sampled_from([None, None, "pairs", "field"]),
    reports=st.sampled_from([None, "marked", "unmarked"]),
    offload=st.sampled_from(["blocks", "bare blocks", "placeholders", "chunks", "silent chunks"]),
    chunk_blocks=st.integers(1, 2),
    skips=st.booleans(),
    partial_entries=st.booleans(),
).map(lambda h: replace(h, partial_entries=h.partial_entries and h.groups[-1].kind == "mamba"))
requests = st.builds(
    Request,
    st.builds(
        lambda shared, own: (0,) * shared + tuple(own),
        st.integers(3, 8),
        st.lists(st.integers(0, 1), min_size=2, max_size=5),
    ),
    st.sampled_from(SCOPES),
    st.sampled_from(IMAGES),
)
ACTIONS = ["serve"] * 5 + ["evict"] * 8 + ["offload"] * 4 + ["twin", "evict from host", "clear"]
steps = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3), st.integers(0, 11)),
    min_size=15,
    max_size=40,
)
PROPERTY = settings(deadline=None, suppress_health_check=list(HealthCheck))


def play(engine, prompts, steps):
    """Yields the events of each step."""
    for action, which, choice in steps:
        request = prompts[which % len(prompts)]
        if action in ("serve", "twin"):
            engine.serve(request, computes_again=action == "twin")
        elif action == "evict":
            engine.evict(choice)
        elif action == "offload":
            engine.offload(request, choice // 3, choice % 3)
        elif action == "evict from host":
            engine.evict_from_host(choice)
        elif not choice:
            engine.clear()
        events, engine.events = engine.events, []
        yield events


def answers(habits, prompts, steps, **options):
    """Yields the mirror's answer and the true one, for each prompt after each step."""
    engine, mirror = Engine(habits), Mirror()
    mirror.add("w", **options)
    for number, events in enumerate(play(engine, prompts, steps)):
        mirror.apply("w", batch(*events), sequence=number)
        for tokens, scope, image in prompts:
            told = mirror.overlap(tokens, scope, media=[image] if image else [])["w"]
            yield told, engine.hit(Request(tokens, scope, image))


@PROPERTY
@given(any_habits, st.lists(requests, min_size=2, max_size=4), steps)
def test_an_answer_that_is_in_step_is_exact(habits, prompts, steps):
    for told, truth in answers(habits, prompts, [("serve", 0, 0), *steps]):
        assert told.num_tokens == truth or not told.in_step


@PROPERTY
@given(any_habits, st.lists(requests, min_size=2, max_size=4), steps)
def test_a_stream_that_leaves_nothing_open_is_always_in_step(habits, prompts, steps):
    habits = replace(
        habits,
        groups=habits.groups if FULL in habits.groups else (FULL,),
        reports=habits.reports and "marked",
        offload="chunks" if "chunks" in habits.offload else "blocks",
        chunk_blocks=habits.chunk_blocks if "chunks" in habits.offload else 1,
        partial_entries=False,
    )
    prompts = [prompt._replace(image=None) for prompt in prompts]
    steps = [
        *(("serve", which, 0) for which in range(len(prompts))),
        *(step for step in steps if step[0] != "clear"),
    ]
    if len(habits.groups) > 1:  # the other groups' chunks are placeholders
        steps = [step for step in steps if step[0] != "offload"]
    for told, truth in answers(habits, prompts, steps, reports_hits=False):
        assert told == (truth, True)


@PROPERTY
@given(any_habits, st.lists(requests, min_size=2, max_size=4), steps)
def test_the_audit_proves_no_leak(tmp_path_factory, habits, prompts, steps):
    engine, contents, peak = Engine(habits), [], 1
    for events in play(engine, prompts, steps):
        contents.append(events)
        peak = max(peak, engine.device.total())
    assert audit(tmp_path_factory.getbasetemp(), batches(*contents), capacity=peak).ok
