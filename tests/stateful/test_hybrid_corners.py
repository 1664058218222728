"""Corners of arenas and recurrent states that short random runs miss."""

from dataclasses import asdict
from itertools import count

import pytest

from kvstate import Budget
from kvstate.model import InvariantViolation, Relocated, Tier, fold
from kvstate.model.terms import block_list
from specs.driver import Driver, room
from specs.hybrids import groups_of, in_chunks
from tests.helpers import span


def arena_of(mix, chunks, **settings):
    config = in_chunks(chunks, tokens_per_block=2, groups=groups_of(mix, 2, 3), **settings)
    return Driver(config, light=True)


def test_a_state_stays_cached_if_taking_over_the_partial_block_makes_enough_room():
    driver = arena_of("f1 s2", 3)
    driver.step("admit", tokens=[0, 0, 1])
    driver.step("commit", sequence=0)
    driver.step("release", sequence=0)
    driver.step("admit", tokens=[0, 0, 1, 0])
    kinds = {event.kind: event.group for event in driver.events}
    assert (kinds["LeafFreed"], kinds["Copied"]) == (0, 1)


@pytest.mark.parametrize(
    ("mix", "chunks", "prompts"),
    [("f1 w2", 5, "000 00101011001 01100 0000100101"), ("f1 s2", 6, "0010010 1000000 00100 00001")],
)
def test_a_block_that_serves_a_hit_by_way_of_a_sibling_is_no_orphan(mix, chunks, prompts):
    driver = Driver(in_chunks(chunks, tokens_per_block=4, groups=groups_of(mix, 4, 5)), light=True)
    for prompt in prompts.split():
        driver.step("admit", tokens=list(map(int, prompt)))
        driver.step("commit", sequence=0)
        driver.step("release", sequence=0)
    assert driver.cache.stats().evicted_blocks


def test_an_admission_does_not_anchor_the_chunk_that_its_headroom_needs():
    driver = arena_of("f1 f3", 6)
    driver.step("admit", tokens=span(1, 8))
    driver.step("truncate", sequence=0, length=2)
    for tokens in (span(11, 14), span(21, 22)):
        driver.step("admit", tokens=tokens)
    for _ in range(2):  # the next blank block is now the only one in use in its chunk
        driver.step("release", sequence=1)
    driver.step("resize", chunks=4)
    driver.step("admit", tokens=[0, 0], headroom=1)
    assert not driver.refused
    assert driver.cache.available_tokens() == 2


@pytest.mark.parametrize("mix", ["f1 w2 s2", "f2 s1"])
@pytest.mark.parametrize("budget", [Budget(4, 2), Budget(3, 2, draft_tokens=1)])
def test_the_smallest_arena_that_reserves_a_request_is_what_it_fills(mix, budget):
    prompt, beams, peaks = span(1, 5), [0, 1], []
    drivers = (arena_of(mix, chunks) for chunks in count(3))
    driver = next(each for each in drivers if each.cache.can_admit(prompt, reserve=budget))
    driver.step("admit", tokens=prompt, reserve=budget)
    driver.step("commit", sequence=0)
    driver.step("fork", sequence=0)
    for _ in range(budget.max_new_tokens):
        for beam in beams:
            tokens = [beam] * (1 + budget.lookahead)
            driver.step("extend", sequence=beam, tokens=tokens, draft=bool(budget.lookahead))
            assert not driver.refused
        peaks.append(room.num_held(driver))
        for beam in beams:
            length = driver.sequences[beam].length - budget.lookahead
            driver.step("truncate", sequence=beam, length=length)
        driver.step("commit_all", batch=beams)
    needed = driver.cache.blocks_needed(len(prompt), **asdict(budget))
    assert needed == tuple(map(max, *peaks))
    assert room.num_chunks(driver, needed) == driver.model.num_chunks


@pytest.mark.parametrize(("then", "reason"), [([], "pressure"), (["commit", "hold"], "resize")])
def test_the_model_refuses_to_move_a_block_that_is_being_written_or_sent(then, reason):
    driver = arena_of("f1 w2", 4)
    driver.step("admit", tokens=[0, 1])
    for command in then:
        driver.step(command, sequence=0)
    (block,), number = driver.handle(0).block_ids, driver.model.last_event + 1
    ids = block_list([block]), block_list([block ^ 1])
    with pytest.raises(InvariantViolation, match="held-stays-put"):
        fold(driver.model, Relocated(number, 0.0, None, None, reason, 0, Tier.DEVICE, *ids))
