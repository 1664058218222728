"""Layers between the tree and a policy, which keep back from it the runs that should stay.

A run goes to the policy as usual. Only when the policy names it does a layer ask whether it should
stay, and then withdraws it, so a run that is never in danger costs nothing more.
"""

from abc import abstractmethod
from collections.abc import Iterable

from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.search import subtree


class Layer(EvictionPolicy):
    def __init__(self, inner: EvictionPolicy, runs: Iterable[Run] = ()) -> None:
        """`runs` are those that the inner policy has on offer."""
        self.inner = inner
        self.passed_on = set(runs)
        self._portion = 0

    def offer(self, run: Run) -> None:
        self.passed_on.add(run)
        self.inner.offer(run)

    def withdraw(self, run: Run) -> None:
        if run in self.passed_on:
            self.passed_on.remove(run)
            self.inner.withdraw(run)
        else:
            self._forget(run)

    def portion(self, run: Run) -> int:
        return self._portion

    def dissolve(self) -> EvictionPolicy:
        """The inner policy, which has all the runs again."""
        for run in self._withheld():
            self._give_back(run)
        return self.inner

    @abstractmethod
    def _withheld(self) -> list[Run]: ...

    @abstractmethod
    def _forget(self, run: Run) -> None:
        """A run is no longer withheld."""

    def _give_back(self, run: Run) -> None:
        self._forget(run)
        self.offer(run)

    def _offered_below(self, run: Run) -> Run:
        """In place of an ancestor that the policy named, whose subtree cannot go as a whole."""
        return next(each for each in subtree([run]) if each in self.passed_on)
