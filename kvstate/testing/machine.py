"""The Hypothesis state machine: tiny pools and two tokens, so that sharing and eviction abound."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Final

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, stateful
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from kvstate.errors import InvalidArgument
from kvstate.model.terms import check_count
from kvstate.testing.adapter import Adapter, defines
from kvstate.testing.faults import ManagerFault
from kvstate.testing.prefix import Prefix
from kvstate.testing.shrinking import shrink
from kvstate.testing.trial import Coverage, Trial, check_setup

_TOKEN: Final = st.integers(0, 1)
_PICK: Final = st.integers(0, 7)
_SALTS: Final = (None, "x", "y")


def check_manager(
    adapter: type[Adapter],
    *,
    examples: int = 200,
    steps: int = 30,
    pool_sizes: Iterable[int] = (2, 4, 6, 9, 12),
    block_sizes: Iterable[int] = (1, 2, 4),
    seed: int | None = 0,
) -> Coverage:
    """Fuzz a manager, and raise `ManagerFault` with the smallest failing example found.

    Args:
        adapter: Your subclass of `Adapter`: the class itself, and not an instance.
        examples: How many random examples to try, each with a new manager.
        steps: The most steps in one example.
        pool_sizes: The values of `num_blocks` to try.
        block_sizes: The values of `tokens_per_block` to try.
        seed: The same seed gives the same examples. `None` tries others each time.
    """
    pools, sizes = sorted(pool_sizes), sorted(block_sizes)
    if not (pools and sizes):
        raise InvalidArgument("pool_sizes and block_sizes each need at least one size")
    for end in 0, -1:
        check_setup(adapter, pools[end], sizes[end])
    settings = hypothesis.settings(
        max_examples=check_count("examples", examples, 1),
        stateful_step_count=check_count("steps", steps, 1) + 1,  # one makes the manager
        phases=[Phase.generate],
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,  # the fault's own script says more than Hypothesis's would
    )
    total, latest = Coverage(), list[Trial]()

    class Machine(_Machine):
        @initialize(num_blocks=st.sampled_from(pools), size=st.sampled_from(sizes))
        def create(self, num_blocks: int, size: int) -> None:
            self.begin(adapter, num_blocks, size)
            self.trial.coverage, latest[:] = total, [self.trial]
            total.examples += 1

    run: Callable[..., None] = stateful.run_state_machine_as_test
    try:
        run(Machine if seed is None else hypothesis.seed(seed)(Machine), settings=settings)
    except ManagerFault as fault:
        smallest = shrink(latest[0]._script, fault, pools, sizes)
        raise ManagerFault(*smallest.args) from smallest.__cause__
    if not total.hits:
        detail = f"no request reused a token in {total.steps} steps, so passing would mean nothing"
        raise ManagerFault("no-reuse", detail)
    return total


_PROMPT: Final[dict[str, Any]] = {
    "source": st.integers(0, 3),
    "cut": st.one_of(st.just(0), _PICK),
    "tail": st.lists(_TOKEN, min_size=1, max_size=4),
    "padding": st.integers(0, 2),
    "salt": st.integers(-len(_SALTS), 8),  # mostly that of the source
}


class _Machine(RuleBasedStateMachine):
    """It only chooses the steps; the trial takes and checks them."""

    def __init__(self) -> None:
        super().__init__()
        self._prompts = [Prefix(None, ())]
        self._names = map("r{}".format, count(1))
        self._has_begun = self._has_failed = False

    def begin(self, adapter: type[Adapter], num_blocks: int, size: int) -> None:
        self.trial = Trial(adapter, num_blocks=num_blocks, tokens_per_block=size)
        self._adapter, self._num_blocks, self._size = adapter, num_blocks, size
        self._has_begun = True

    @rule(**_PROMPT)
    def serve(self, **prompt: Any) -> None:
        with self._watched():
            if name := self._admit(**prompt):
                self.trial.commit(name)
                self.trial.release(name)

    @rule(commit=st.booleans(), **_PROMPT)
    def admit(self, commit: bool, **prompt: Any) -> None:
        with self._watched():
            if (name := self._admit(**prompt)) and commit:
                self.trial.commit(name)

    @precondition(lambda self: self.trial.running)
    @rule(pick=_PICK)
    def commit(self, pick: int) -> None:
        with self._watched():
            self.trial.commit(self._running(pick))

    @precondition(lambda self: self.trial.running and defines(self._adapter, "append"))
    @rule(pick=_PICK, token=_TOKEN)
    def append(self, pick: int, token: int) -> None:
        with self._watched():
            self.trial.append(self._running(pick), token)

    @precondition(lambda self: self.trial.running)
    @rule(pick=_PICK)
    def release(self, pick: int) -> None:
        with self._watched():
            self.trial.release(self._running(pick))

    @precondition(lambda self: not self.trial.running and defines(self._adapter, "clear"))
    @rule()
    def clear(self) -> None:
        with self._watched():
            self.trial.clear()

    def teardown(self) -> None:
        if self._has_begun:
            try:
                if not self._has_failed:
                    self.trial.finish()
            finally:
                self.trial.close()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Hypothesis tears down after a failure too, and a second one would hide the first."""
        self._has_failed = True
        yield
        self._has_failed = False

    def _admit(self, source: int, cut: int, tail: list[int], padding: int, salt: int) -> str | None:
        """A recent prompt, less up to two blocks at its end, and with a new ending."""
        earlier = self._prompts[-1 - source % len(self._prompts)]
        num_cut = cut * -(-self._size // 4) % (2 * self._size + 1)
        kept = earlier.tokens[: max(0, len(earlier.tokens) - num_cut)]
        tokens = [*kept, *tail, *[0] * padding * self._size][: self._num_blocks * self._size]
        is_new_salt = self._adapter.supports_salts and salt < 0
        prompt = Prefix(_SALTS[salt] if is_new_salt else earlier.salt, tuple(tokens))
        name = next(self._names)
        if not self.trial.admit(name, tokens, prompt.salt):
            return None
        self._prompts.append(prompt)
        return name

    def _running(self, pick: int) -> str:
        return self.trial.running[pick % len(self.trial.running)]
