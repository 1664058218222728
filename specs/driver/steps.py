"""One step: a command, and then every check."""

import signal
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from kvstate import CacheConfig, InvariantViolation
from specs.driver import control, growing, serving, sharing, writing
from specs.driver.checks import check_standing, check_step
from specs.driver.failures import Check, CheckFailed
from specs.driver.rig import Rig
from specs.driver.thresholds import lowered_thresholds

_ALL: tuple[Callable[..., None], ...] = (
    *(serving.lookup, serving.admit, serving.skip_ahead, serving.fork, serving.reorder),
    *(serving.release, serving.add_dummies),
    *(growing.append, growing.extend, growing.grow, growing.resolve, growing.truncate),
    *(writing.schedule, writing.retract, writing.commit, writing.commit_all, writing.load),
    *(control.pin, control.pin_prompts, control.unpin, control.hold, control.release_hold),
    *(control.release_subtree, control.release_scopes, control.clear, control.tick),
    *(control.expire, control.rejoin, control.mistake, control.release_twice),
    *(control.resize, control.drain, control.close),
    *(sharing.set_quota, sharing.expect, sharing.cancel),
)
COMMANDS = {command.__name__: command for command in _ALL}
STORE_COMMANDS = ("save", "prefetch", "spoil")  # in outside.py, which imports torch
_DROPS = ("release_subtree", "release_scopes", "clear", "drain")
CPU_SECONDS_PER_STEP = 3.0  # a step takes about a millisecond


class Step(NamedTuple):
    command: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in self.arguments.items())
        return f"driver.step({self.command!r}{arguments})"


class Hung(BaseException):
    """Not an `Exception`, so that the code under test cannot swallow it."""


@cache
def _listen_for_timer() -> None:
    def interrupt(*_: object) -> None:
        raise Hung

    signal.signal(signal.SIGVTALRM, interrupt)


class Driver(Rig):
    def __init__(
        self,
        config: CacheConfig,
        *,
        bulk: bool = False,
        **options: Any,
    ) -> None:
        """With `bulk`, the cache runs its code for long runs and wide nodes."""
        self.bulk = bulk
        with self._thresholds():
            super().__init__(config, **options)

    def step(self, command: str, **arguments: Any) -> None:
        """Raises `CheckFailed`, with the name of the rule or check."""
        with self._thresholds(), named_failures():
            self.transition(Step(command, arguments))
            if self.events:  # a change without one has failed `live-equals-model` by now
                check_standing(self)

    def has_holders_for(self, step: Step) -> bool:
        """False if the step names a sequence, pin or hold that is not there."""
        given = step.arguments
        lists: dict[str, Sized] = {"unpin": self.pins, "release_hold": self.holds}
        holders = (lists | {"cancel": self.waiting}).get(step.command, self.sequences)
        indices: list[int] = [
            *given.get("batch", ()),
            given.get("sequence", -1),
            given.get("index", -1),
        ]
        return max(indices) < len(holders)

    def transition(self, step: Step) -> None:
        self.act(step)
        check_step(self)

    def act(self, step: Step) -> None:
        self.forget_step()
        try:
            if step.command in STORE_COMMANDS:
                getattr(_outside(), step.command)(self, **step.arguments)
            elif step.command in _DROPS and self.outside.objects:
                _outside().drop(self, lambda: COMMANDS[step.command](self, **step.arguments))
            else:
                COMMANDS[step.command](self, **step.arguments)
        finally:
            self.catch_up()  # an illegal event explains a crash better than the crash does

    def _thresholds(self) -> AbstractContextManager[None]:
        return lowered_thresholds() if self.bulk else nullcontext()


@cache
def _outside() -> ModuleType:
    left, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)  # the import may outlast a step's time
    module = import_module("specs.driver.outside")
    signal.setitimer(signal.ITIMER_VIRTUAL, left)
    return module


@contextmanager
def named_failures() -> Iterator[None]:
    """Turns every way of failing into a `CheckFailed`, even an endless loop."""
    _listen_for_timer()
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_PER_STEP)
    try:
        yield
    except CheckFailed:
        raise
    except InvariantViolation as violation:
        raise CheckFailed(violation.rule, str(violation)) from violation
    except Hung as error:
        raise CheckFailed(Check.CALLS_RETURN, "it does not end") from error
    except Exception as error:
        raise CheckFailed(Check.CALLS_RETURN, f"it raised {error!r}") from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
