"""The Hypothesis state machine, on fixed seeds. `make machine` runs it for long, on fresh ones."""

from kvstate import KVCacheManager
from specs.coverage import Coverage
from specs.machine import HYBRID_SEEDS, SHARING_SEEDS, STORE_SEEDS, SharingMachine, run_machine

# These change no state, or none of the cache's. The driver asks them around its steps.
QUESTIONS = "match can_admit can_append available_tokens blocks_needed snapshot stats flush"
OTHERWISE = "subscribe unsubscribe close"  # in `subscribe_late`, and at the end of a run


def test_every_check_holds_after_every_call_and_every_situation_occurs():
    coverage = Coverage()
    run_machine(coverage=coverage)
    run_machine(HYBRID_SEEDS, hybrid=True, coverage=coverage)
    run_machine(STORE_SEEDS, stores=True, coverage=coverage)
    run_machine(SHARING_SEEDS, sharing=True, coverage=coverage)
    assert coverage.missing() == []


def test_every_command_of_the_manager_has_a_rule():
    calls = {
        name
        for name in dir(KVCacheManager)
        if not name.startswith("_") and callable(getattr(KVCacheManager, name))
    }
    assert calls - set(dir(SharingMachine)) == {*QUESTIONS.split(), *OTHERWISE.split()}


def test_an_idle_suite_is_told_what_it_missed():
    assert {"Evicted", "Moved HOST", "reason window", "call fork"} <= set(Coverage().missing())
