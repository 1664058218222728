"""Evicting last what waiting requests want, and of that first what is wanted latest."""

from collections.abc import Iterable

from kvstate.planning.line import WaitingLine, Want
from kvstate.planning.waiting import Hint
from kvstate.policies.layer import Layer
from kvstate.state import LiveState
from kvstate.state.policy import EvictionPolicy
from kvstate.state.queue import RunQueue
from kvstate.state.run import Run


class WantedLast(Layer):
    """A run is withheld for the soonest request that wants its last block, until that leaves."""

    def __init__(
        self, inner: EvictionPolicy, runs: Iterable[Run], state: LiveState, line: WaitingLine
    ) -> None:
        super().__init__(inner, runs)
        self._groups, self._line = state.groups, line
        self._latest_first = RunQueue()
        self._kept_for: dict[Run, Hint] = {}

    def victim(self) -> Run:
        line = self._line
        if line.cancelled:
            line.tidy()
        while True:
            if not self.passed_on:
                run = self._latest_first.first()[2]
                if (want := line.want(run)) is not None and want.hint is self._kept_for[run]:
                    self._portion = want.num_blocks
                    return run
                self._forget(run)
                if want is None or want.hint is None:
                    self.offer(run)
                else:
                    self._withhold(run, want)
                continue
            run = self.inner.victim()
            want = line.want(run)
            if run not in self.passed_on and (want is not None or run.offered):
                want = line.want(run := self._offered_below(run))
            if want is None or want.hint is None:
                portion = self.inner.portion(run)
                self._portion = portion if want is None else min(portion, want.num_blocks)
                return run
            self.withdraw(run)
            self._withhold(run, want)

    def _withhold(self, run: Run, want: Want) -> None:
        assert want.hint is not None
        if self._groups[run.group].kind.evicts_interior:  # its hit may have moved on from these
            for earlier in [each for each in want.hint.withheld if each.group == run.group]:
                if not self._line.used(want.hint, earlier):
                    want.hint.withheld[earlier](earlier)
        self._kept_for[run], want.hint.withheld[run] = want.hint, self._give_back
        self._latest_first.add(run, -want.hint.order)
        if want.first > run.start:  # what lies behind the window is offered on its own
            self._groups[run.group].tree.split(run, want.first - run.start)

    def _withheld(self) -> list[Run]:
        return list(self._kept_for)

    def _forget(self, run: Run) -> None:
        self._kept_for.pop(run).withheld.pop(run, None)
        self._latest_first.discard(run)
