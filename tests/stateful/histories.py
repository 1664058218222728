from random import Random

from kvstate.model import fold
from specs.workload import Workload, families


def history(seed, num_moves, wanted=lambda driver: True):
    """Each event of a random run, with the model's state before it. Do not change that state."""
    random, events = Random(seed), []
    workload = Workload(random, light=True)
    if wanted(workload.driver):
        state = workload.driver.model.copy()
        workload.on_step = lambda driver, _: events.extend(driver.events)
        for family in families(random, num_moves):
            workload.play(family)
        for event in events:
            yield state, event
            fold(state, event)
