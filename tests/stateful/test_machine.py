"""The Hypothesis stateful suite. KVSTATE_FUZZ=long runs it for long, on fresh seeds."""

import os

from hypothesis import HealthCheck, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from specs.coverage import Coverage
from specs.driver import CheckFailed
from specs.workload import Workload

QUICK = settings(
    max_examples=200,
    stateful_step_count=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
)
LONG = settings(QUICK, max_examples=10_000, stateful_step_count=100, print_blob=True)


class CacheMachine(RuleBasedStateMachine):
    """The checks are in `Driver.step`, so they follow every call and not only every rule."""

    def __init__(self, coverage):
        super().__init__()
        self.coverage = coverage
        self.workload = None
        self.failed = False

    @initialize(seed=st.integers())
    def start(self, seed):
        self.workload = Workload(seed)
        self.workload.on_step = self.coverage.note

    # Hypothesis switches some rules off in each run, so each of these keeps requests flowing.
    @rule()
    def serve(self):
        self.play("arrive", "advance")

    @rule()
    def decode(self):
        self.play("decode", "arrive", "advance")

    @rule()
    def branch(self):
        self.play("branch", "advance", "arrive")

    @rule()
    def retain(self):
        self.play("retain", "arrive", "advance")

    @rule()
    def disturb(self):
        self.play("disturb", "arrive", "advance")

    def play(self, *families):
        self.checked(self.workload.play, self.workload.random.choice(families))

    def teardown(self):
        if self.workload is not None and not self.failed:
            self.checked(self.workload.do, "close")

    def checked(self, action, argument):
        self.failed = True  # also if Hypothesis abandons the run
        try:
            action(argument)
        except CheckFailed:
            note(str(self.workload.case()))
            raise
        self.failed = False


def test_every_check_holds_after_every_step_and_every_kind_of_event_occurs():
    coverage = Coverage()

    def machine():
        return CacheMachine(coverage)

    if os.environ.get("KVSTATE_FUZZ") == "long":
        run_state_machine_as_test(machine, settings=LONG)
    else:
        run_state_machine_as_test(seed(0)(machine), settings=QUICK)
    assert coverage.missing() == []
