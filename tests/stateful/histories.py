from kvstate.model import fold
from specs.hybrids import HybridWorkload
from specs.workload import Workload


def history(seed, num_moves, wanted=lambda driver: True, hybrid=False, **options):
    """Each event of a random run, with the model's state before it. Do not change that state."""
    workload, events = (HybridWorkload if hybrid else Workload)(seed, light=True, **options), []
    if wanted(workload.driver):
        state = workload.driver.model.copy()
        workload.on_step = lambda driver, _: events.extend(driver.events)
        workload.run(num_moves)
        for event in events:
            yield state, event
            fold(state, event)
