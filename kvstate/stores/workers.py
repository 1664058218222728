"""The threads that wait for a store, so that a cache's thread never has to."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_FAILURES_BEFORE_PAUSE = 3
_PAUSE_SECONDS = 5.0


class Workers:
    """Runs jobs in order of arrival, and says when a failing store should be left alone.

    Python waits for a `ThreadPoolExecutor` at exit, which a frozen mount would make endless.
    """

    def __init__(self, name: str, count: int) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._count = count
        self._num_failures, self._last_failure = 0, 0.0
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def wait_for(self, job: Callable[[], object], timeout: float | None) -> bool:
        """Whether the job ended in time. With one thread, all earlier ones have then ended too."""
        ended = threading.Event()
        self.submit(lambda: (job(), ended.set()))  # type: ignore[func-returns-value]
        return ended.wait(timeout)

    def stop(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    @property
    def is_paused(self) -> bool:
        is_failing = self._num_failures >= _FAILURES_BEFORE_PAUSE
        return is_failing and time.monotonic() < self._last_failure + _PAUSE_SECONDS

    def note_outcome(self, *, answered: bool) -> None:
        self._last_failure = time.monotonic()
        self._num_failures = 0 if answered else self._num_failures + 1

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may own much memory
