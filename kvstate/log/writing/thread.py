"""The queue between the serving thread and the disk, and the thread that empties it.

The thread is no daemon and ends whenever it runs out of work. So a process that never closes its
log still writes all of it and still exits, also where `atexit` does not run, as in a child of
`multiprocessing`.
"""

import os
import threading
import time
import weakref
from collections import deque
from pathlib import Path

from kvstate.log.writing.recorder import Entry, Recorder

_WAKE_BYTES = 2 << 20
_WRITE_BYTES = 8 << 20
_EXIT_POLL_SECONDS = 0.1

# Readers look here, so that a log that this process writes is always read up to date.
_open_logs: "weakref.WeakValueDictionary[int, WritingThread]" = weakref.WeakValueDictionary()


class WritingThread:
    def __init__(self, recorder: Recorder, flush_interval: float, max_bytes: int) -> None:
        self.recorder = recorder
        self.inherited = False  # whether this is a forked copy, which must not write
        self._flush_interval = flush_interval
        self._max_bytes = max_bytes
        self._wake_bytes = min(_WAKE_BYTES, max_bytes // 2)
        self._entries: deque[tuple[Entry, int]] = deque()  # each with the total up to it
        # Each total has one writer, so the usual `put` needs no lock.
        self._bytes_put = 0
        self._bytes_done = 0
        self._wake_at = self._wake_bytes
        self._busy_since: float | None = None
        self._running = False
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._writing = threading.RLock()
        self.path = recorder.files.path.resolve()
        _open_logs[id(self)] = self  # not by path, which a moved log shares with the next

    def put(self, entry: Entry, num_bytes: int) -> bool:
        """Queue the entry. Returns whether there is room for another."""
        total = self._bytes_put + num_bytes
        self._entries.append((entry, total))
        self._bytes_put = total
        if not self._running:
            self._start()
        if total >= self._wake_at:
            self._wake_at = total + self._wake_bytes
            self._wake.set()
        return total - self._bytes_done < self._max_bytes

    def wait_for_room(self, max_stall: float) -> bool:
        """Wait for a disk that is slow, but not for one whose write has lasted `max_stall`."""
        if self._has_room():
            return True
        self._wake.set()
        now, busy_since = time.monotonic(), self._busy_since
        with self._progress:
            return self._progress.wait_for(self._has_room, (busy_since or now) + max_stall - now)

    def drain(self, *, sync: bool = False) -> None:
        """Write what is queued, on the calling thread."""
        with self._writing:
            goal = self._entries[-1][1] if self._entries else -1
            while self._entries and self._entries[0][1] <= goal:
                self._write_some()
            if sync:
                self.recorder.sync()

    def check(self) -> None:
        with self._writing:
            self.recorder.check()

    def close(self, *, complete: bool) -> None:
        with self._writing:
            self.drain()
            self.recorder.finish(complete=complete)
            _open_logs.pop(id(self), None)
        self._wake.set()

    def _write_some(self) -> None:
        """Take a long queue in parts, so that a slow disk is seen to make progress."""
        entries, total = [], self._bytes_done
        self._busy_since = time.monotonic()
        try:
            while self._entries and total - self._bytes_done < _WRITE_BYTES:
                entry, total = self._entries.popleft()
                entries.append(entry)
            self.recorder.record(entries)
        except BaseException as error:  # such as Ctrl-C; the entries are gone, so mark a gap
            self.recorder.fail(error)
            raise
        finally:
            self._busy_since = None
            with self._progress:
                self._bytes_done = total
                self._progress.notify_all()

    def _has_room(self) -> bool:
        return self._bytes_put - self._bytes_done < self._max_bytes

    def _start(self) -> None:
        main, current = threading.main_thread(), threading.current_thread()
        if current is main and not main.is_alive():  # an exit handler: nobody would wait for it
            self.drain()
            return
        self._running = True
        daemon = current.daemon and not main.is_alive()
        try:
            threading.Thread(target=self._run, name="kvstate-log", daemon=daemon).start()
        except RuntimeError:  # the interpreter is shutting down, or out of threads
            self._running = False
            self.drain()

    def _run(self) -> None:
        try:
            self._pause()
            while self._entries and threading.main_thread().is_alive():
                self.drain()
                self._pause()
        finally:
            self._running = False
            with self._writing:
                self.drain()  # whatever was put while `_running` was still set
                if self.recorder.owes_sync:
                    self.recorder.sync()

    def _pause(self) -> None:
        """Let work gather, but notice soon that the process is ending."""
        deadline = time.monotonic() + self._flush_interval
        while (
            self._bytes_put - self._bytes_done < self._wake_bytes
            and threading.main_thread().is_alive()
            and (left := deadline - time.monotonic()) > 0
        ):
            if self._wake.wait(min(left, _EXIT_POLL_SECONDS)):
                break
        self._wake.clear()


def drain_if_open(path: Path) -> None:
    """If this process is writing the log, put its queued events on disk."""
    path = path.resolve()
    for thread in _all_open():
        if thread.path == path:
            thread.drain()


def _all_open() -> list[WritingThread]:
    return [thread for ref in _open_logs.valuerefs() if (thread := ref()) is not None]


def _disown_after_fork() -> None:
    for thread in _all_open():
        thread.inherited = True
        thread.recorder.files.close()
    _open_logs.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
