import runpy
from collections import defaultdict
from dataclasses import replace
from random import Random

import pytest

from specs.driver import CheckFailed, Counterexample, Driver, Step
from specs.driver.labels import label_runs
from specs.explore.copies import Copier
from specs.explore.fields import LEFT_OUT, READ, fields_within
from specs.explore.key import state_key
from specs.explore.search import Search
from specs.explore.worlds import WORLDS
from specs.plants import PLANTS, planted

WORLD = {world.name: world for world in WORLDS}
PLANT = {plant.name: plant for plant in PLANTS}


def test_the_state_key_accounts_for_every_field_of_the_manager():
    driver = Driver(WORLD["reserve"].config, interior=True, light=True)
    driver.step("admit", **WORLD["reserve"].requests[2])
    driver.step("commit", sequence=0)
    driver.step("pin", tokens=[0, 0])
    driver.step("append", batch=[0], tokens=[0])
    hybrid = Driver(WORLD["states"].config, light=True)
    found = fields_within(driver.cache) | fields_within(hybrid.cache)
    decided = {
        f"{owner}.{name}"
        for table in (READ, *LEFT_OUT.values())
        for owner, names in table.items()
        for name in names.split()
    }
    assert found - decided == set(), "add them to the key, or say in fields.py why not"
    assert decided - found == set(), "they are gone; take them out of fields.py"


def successors(world, copier, frozen):
    """Each step's refusal, the shape of its events, and where it leads."""
    outcomes, start = [], copier.thaw(frozen)
    start.runs = label_runs(start.cache.snapshot())
    for step in world.steps(start):
        driver = copier.thaw(frozen)
        driver.runs = start.runs
        driver.act(step)
        events = [(e.kind, e.reason, e.tier, len(getattr(e, "blocks", ()))) for e in driver.events]
        outcomes.append((str(step), driver.refused, events, state_key(driver)))
    return outcomes


@pytest.mark.parametrize("world", WORLDS, ids=WORLD)
def test_states_with_one_key_have_the_same_successors(world):
    """Different walks reach a key with other block ids, sequence ids, event numbers and times."""
    random, copier, met = Random(0), Copier(), defaultdict(list)
    for _ in range(8):
        driver = Driver(world.config, interior=world.interior, light=True)
        for _ in range(40):
            driver.transition(random.choice(list(world.steps(driver))))
            if random.random() < 0.15:
                driver.transition(Step("drain", {}))
            met[state_key(driver)].append(copier.freeze(driver))
    twins = [copies for copies in met.values() if len(copies) > 1]
    assert len(twins) >= 10
    for first, *_, last in twins[:25]:
        assert successors(world, copier, first) == successors(world, copier, last)


def test_the_key_tells_apart_equal_trees_that_evict_in_another_order():
    def after(*prompts):
        driver = Driver(WORLD["partial"].config, light=True)
        for tokens in prompts:
            driver.step("admit", tokens=tokens)
            driver.step("commit", sequence=0)
            driver.step("release", sequence=0)
        return driver

    a, b = [0, 0, 0], [1, 1, 1]
    first, second = after(a, b, a, b), after(a, b, b, a)
    assert first.cache.snapshot().runs == second.cache.snapshot().runs
    assert state_key(first) != state_key(second)


@pytest.mark.parametrize(
    ("plant", "world", "name", "num_steps"),
    [
        ("skipped-copy-on-write", "forks", "one-writer", 3),
        ("hit-across-salts", "scopes", "hit-equals-model", 2),
        ("empty-scopes", "closed", "ends-empty", 3),
    ],
)
def test_a_counterexample_is_a_shortest_one_and_runs_as_a_script(
    plant, world, name, num_steps, tmp_path
):
    script = tmp_path / "counterexample.py"
    with planted(PLANT[plant]):
        with pytest.raises(Counterexample) as found:
            Search(WORLD[world]).run(None)
        assert (found.value.failure.name, len(found.value.case.steps)) == (name, num_steps)
        script.write_text(str(found.value.case))
        with pytest.raises(CheckFailed, match=name):
            runpy.run_path(str(script))
    runpy.run_path(str(script))


def test_a_search_ends_when_no_new_state_is_left():
    world = replace(WORLD["closed"], requests=({"tokens": [0]},), commands="", most_sequences=1)
    search = Search(replace(world, fixed=())).run(None)
    assert (len(search.seen), search.num_transitions) == (3, 4)  # empty, admitted, committed
    assert search.exhausted
    assert not Search(world).run(1).exhausted


def test_a_store_that_ignores_a_drop_is_caught(monkeypatch):
    monkeypatch.setattr("kvstate.stores.shelf.Shelf.drop", lambda *_: None)
    driver = Driver(WORLD["store"].config, light=True)
    driver.step("admit", tokens=[0, 0, 1])
    driver.step("commit", sequence=0)
    driver.step("save", tokens=[0, 0, 1])
    driver.step("clear")
    with pytest.raises(CheckFailed):
        driver.step("prefetch", tokens=[0, 0, 1])
