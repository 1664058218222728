"""Long events take other ways through the model's arrays than those of the tiny fuzzed pools."""

import pickle
from random import Random

import pytest
from msgspec.structs import replace

from kvstate import AttentionGroup, Media, ReuseScope
from kvstate.model import (
    Evicted,
    GroupLayout,
    InvariantViolation,
    Layout,
    ModelState,
    Rule,
    Tier,
    Written,
    check_state,
    fold,
)
from kvstate.model.lineup import Lineup
from kvstate.model.terms import block_list as ids
from tests.helpers import make_cache, record, run, span, start

FULL, WINDOW = AttentionGroup(), AttentionGroup(window=50)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"host_blocks": 100},
        {"groups": [WINDOW]},
        {"groups": [FULL, WINDOW], "stable_tables": True},
    ],
)
def test_long_branching_prompts_leave_the_model_equal_to_the_cache(options):
    random, cache, prompts = Random(0), make_cache(400, **options), [[]]
    model = cache._journal.model
    for _ in range(40):
        head = random.choice(prompts)[: random.randrange(300)]
        prompts.append(head + [random.randrange(3) for _ in range(random.randrange(1, 300))])
        media = [Media(at, at + 2, b"m") for at in (90, 200) if at + 2 <= len(prompts[-1])]
        arguments = {"media": media[: random.randrange(3)]}
        arguments["scope"] = ReuseScope(salt=random.choice([None, None, "x"]))
        twins = [cache.admit(prompts[-1], **arguments) for _ in range(random.randint(1, 2))]
        cache.commit_all(twins)
        if not random.randrange(8):
            cache.release_subtree(head[:40])
        check_state(model)
        for sequence in twins:
            cache.release(sequence)
        assert model.snapshot() == cache.snapshot()
    assert pickle.loads(pickle.dumps(model)) == model.copy() == model
    assert ModelState.restore(model.snapshot()).snapshot() == cache.snapshot()
    cache.clear()
    for tree in (group.tree for group in model.groups):
        assert tree.num_spare == tree.end - 1
        assert not any([*tree.branches, *tree.labels])


def test_positions_behind_a_window_may_far_outnumber_the_blocks():
    cache = make_cache(4, groups=[AttentionGroup(window=4)])
    sequence = start(cache, span(1, 4))
    for token in range(400):
        cache.append([sequence], [token])
        cache.commit(sequence)
    model = cache._journal.model.copy()
    check_state(model)
    assert len(model.groups[0].edge_of) == 101
    assert model.snapshot() == cache.snapshot()


def test_the_largest_pool_of_the_largest_blocks_has_a_model():
    layout = Layout(1 << 16, (GroupLayout(1 << 26),), True)
    assert not ModelState.empty(layout).snapshot().runs


def refusal(state, event):
    before = state.copy()
    with pytest.raises(InvariantViolation) as caught:
        fold(state, event)
    assert state == before
    return caught.value.rule, caught.value.block


@pytest.mark.parametrize("index", [0, 7, 8, 41, 98])
def test_every_block_of_a_long_event_is_checked(index):
    cache = make_cache(300)
    run(cache, span(1, 400))
    run(cache, span(1001, 1040))
    state, events = cache._journal.model.copy(), record(cache)
    cache.admit(span(1, 401))
    admitted, reused, _ = events
    tokens = bytearray(admitted.tokens)
    tokens[16 * index + 12] ^= 1
    assert refusal(state, replace(admitted, tokens=bytes(tokens)))[0] == Rule.HIT_IS_LONGEST
    fold(state, admitted)
    wrong = {105: Rule.HIT_MATCHES_PROMPT, 299: Rule.LIFE_CYCLE, 99: Rule.WELL_FORMED}
    for block, rule in {**wrong, 300: Rule.WELL_FORMED}.items():
        blocks = reused.blocks[:]
        blocks[index] = block
        assert refusal(state, replace(reused, blocks=blocks)) == (rule, block)
    others = ids(block for block in range(100) if block != index + 1)
    evicted = Evicted(reused.number, 0.0, None, None, "pressure", 0, Tier.DEVICE, others)
    assert refusal(state, evicted) == (Rule.CHILDREN_FIRST, index)
    head = replace(evicted, blocks=ids(range(index + 1)))
    assert refusal(state, head) == (Rule.CHILDREN_FIRST, index)


@pytest.mark.parametrize("index", [0, 7, 18])
def test_a_chain_cannot_leave_while_another_branches_off_it(index):
    cache = make_cache(300)
    run(cache, span(1, 80))
    run(cache, span(1, 4 * index + 4) + span(1001, 1004))
    state = cache._journal.model
    header = (state.last_event + 1, 0.0, None, None, "pressure", 0, Tier.DEVICE)
    assert refusal(state, Evicted(*header, ids(range(20)))) == (Rule.CHILDREN_FIRST, index)
    two_chains = Evicted(*header, ids([3, 20]))  # with one child and with none, as a chain has
    assert refusal(state, two_chains)[0] == Rule.CHILDREN_FIRST


def test_blocks_may_be_written_in_any_order_but_not_without_a_parent():
    cache = make_cache(40)
    cache.schedule(cache.admit(span(1, 80)))
    state = cache._journal.model
    header = (state.last_event + 1, 0.0, None, None, "commit", 0, Tier.DEVICE)
    gapped = Written(*header, ids([*range(9), *range(10, 20)]))
    assert refusal(state, gapped) == (Rule.UNWRITTEN_STAYS_PUT, 10)
    fold(state, Written(*header, ids(reversed(range(19)))))
    assert state.groups[0].unwritten == {19}


def test_a_search_begins_with_a_sequences_forks_and_reaches_everyone():
    lineup = Lineup([1, 2, 3, 4])
    lineup.insert(5, behind=2)
    lineup.remove(3)
    assert list(lineup.around(2)) == [2, 5, 1, 4]
    assert list(lineup.around(None)) == [1, 2, 5, 4]
