import hypothesis
import pytest

from specs.driver import Check
from specs.fuzz import play
from specs.plants import PLANTS, Plant, StalePlant, first_catch, planted
from specs.plants.hybrid import HYBRID
from specs.plants.planting import Edit

PLANT = {plant.name: plant for plant in PLANTS}


@pytest.mark.parametrize(
    "plant",
    [pytest.param(plant, marks=[pytest.mark.slow] * plant.hybrid) for plant in PLANTS],
    ids=PLANT,
)
def test_the_machine_catches_the_plant_with_calls_that_pass_without_it(plant):
    found = first_catch(plant)
    assert found is not None
    assert found.case.run(light=not plant.needs_observers)[1] is None


def test_no_plant_for_hybrid_caches_is_stale():
    for plant in HYBRID:
        with planted(plant):
            pass


@pytest.mark.parametrize(
    "edit",
    [
        Edit("manager.commands.evict:make_room", "no such text", ""),
        Edit("manager.commands.evict:make_room", "policy", ""),
        Edit("manager.commands.evict:no_such_function", "", ""),
        Edit("manager.no_such_module:make_room", "", ""),
    ],
)
def test_a_stale_plant_fails_loudly_and_leaves_nothing_planted(edit):
    plant = Plant("stale", "", (*PLANT["needless-refusal"].edits, edit))
    with pytest.raises(StalePlant, match="stale"), planted(plant):
        pass
    assert all(play(seed, light=True).failure is None for seed in range(3))


def test_hypothesis_shrinks_a_simple_failure_to_its_two_calls():
    found = first_catch(PLANT["double-release"], shrink=True)
    assert found.failure.name == Check.REFUSAL_CHANGES_NOTHING
    assert len(found.case.steps) <= (2 if hypothesis.__version_info__ >= (6, 177) else 4)
