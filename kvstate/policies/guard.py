"""Keeps an outside policy's mistakes away from the cache."""

from collections.abc import Callable, Iterable
from operator import index
from typing import ParamSpec, TypeVar

from kvstate.errors import ConfigError
from kvstate.model.terms import Layout, Media, ReuseScope, Tier
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.policies.view import ReadOnlyRun
from kvstate.state.policy import EvictionPolicy, Stops
from kvstate.state.run import Run
from kvstate.state.search import subtree

P = ParamSpec("P")
T = TypeVar("T")

_METHODS = ("offer", "withdraw", "victim", "portion", "admitted", "releasing")


class GuardedPolicy(LeastRecentlyUsed):
    """Follows a policy until it raises or names a run that cannot go, and LRU from then on.

    A policy is asked in the middle of a command, when it is too late to refuse.
    """

    def __init__(
        self, policy: EvictionPolicy, on_failure: Callable[[object, Exception], None]
    ) -> None:
        if missing := [name for name in _METHODS if not hasattr(policy, name)]:
            raise ConfigError(
                f"the policy factory made a {type(policy).__name__}, which has no {missing[0]}(); "
                "derive it from EvictionPolicy"
            )
        super().__init__()
        self._policy = policy
        self._on_failure = on_failure
        self._failed = False

    def offer(self, run: Run) -> None:
        super().offer(run)
        self._try(self._policy.offer, ReadOnlyRun.of(run))

    def withdraw(self, run: Run) -> None:
        super().withdraw(run)
        self._try(self._policy.withdraw, ReadOnlyRun.of(run))

    def victim(self) -> Run:
        return self._try(self._checked_victim) or super().victim()

    def portion(self, run: Run) -> int:
        return self._try(self._checked_portion, run) or super().portion(run)

    def attached(self, layout: Layout) -> None:
        if hasattr(self._policy, "attached"):
            self._try(self._policy.attached, layout)

    def resized(self, factor: float) -> None:
        if hasattr(self._policy, "resized"):
            self._try(self._policy.resized, factor)

    def checkpoints(self, stops: Stops) -> Iterable[int]:
        chosen = None
        if hasattr(self._policy, "checkpoints"):
            chosen = self._try(lambda: list(map(index, self._policy.checkpoints(stops))))
        return super().checkpoints(stops) if chosen is None else chosen

    def admitted(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], num_reused: int
    ) -> None:
        self._try(self._policy.admitted, scope, tokens, media, num_reused)

    def releasing(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], last: Run
    ) -> None:
        self._try(self._policy.releasing, scope, tokens, media, ReadOnlyRun.of(last))

    def _checked_victim(self) -> Run:
        run = ReadOnlyRun.run_behind(self._policy.victim())
        is_known = run in self._queue or any(each in self._queue for each in subtree([run]))
        if run.holders or run.tier is not Tier.DEVICE or not is_known:
            raise ValueError("victim() named a run that is held, gone or in another group")
        return run

    def _checked_portion(self, run: Run) -> int:
        return min(max(1, index(self._policy.portion(ReadOnlyRun.of(run)))), len(run.blocks))

    def _try(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        if not self._failed:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                self._failed = True
                self._on_failure(self._policy, error)
        return None
