"""The thread that takes queued commands to the disk.

The thread is no daemon and ends whenever it runs out of work. So a process that never closes its
log still writes all of it and still exits, also where `atexit` does not run, as in a child of
`multiprocessing`.
"""

import os
import threading
import time
import weakref
from pathlib import Path

from kvstate.io.queue import BoundedQueue
from kvstate.log.writing.recorder import Entry, Recorder

_WAKE_BYTES = 2 << 20
_WRITE_BYTES = 8 << 20
_EXIT_POLL_SECONDS = 0.1
_BRAKE_SECONDS = 0.0005

# Readers look here, so that a log that this process writes is always read up to date.
_open_logs: "weakref.WeakValueDictionary[int, WritingThread]" = weakref.WeakValueDictionary()


class WritingThread:
    def __init__(self, recorder: Recorder, flush_interval: float, max_bytes: int) -> None:
        self.recorder = recorder
        self.inherited = False  # whether this is a forked copy, which must not write
        self._flush_interval = flush_interval
        self._queue: BoundedQueue[Entry] = BoundedQueue(max_bytes)
        self._wake_bytes = min(_WAKE_BYTES, max_bytes // 2)
        self._running = False
        self._wake = threading.Event()
        self._writing = threading.RLock()
        self.path = recorder.files.path.resolve()
        _open_logs[id(self)] = self  # not by path, which a moved log shares with the next

    def put(self, entry: Entry, num_bytes: int) -> bool:
        """Queue the entry. Returns whether there is room for another."""
        queued = self._queue.put(entry, num_bytes)
        if not self._running:
            self._start()
        if queued >= self._wake_bytes and not self._wake.is_set():
            self._wake.set()
        if 2 * queued > self._queue.max_bytes and self.recorder.is_checkpointing:
            time.sleep(_BRAKE_SECONDS)  # many short waits, in place of a long one at a full queue
        return queued < self._queue.max_bytes

    def wait_for_room(self, max_stall: float) -> bool:
        """Wait for a disk that is slow, but not for one whose write has lasted `max_stall`."""
        return self._queue.wait_for_room(max_stall)

    def drain(self, *, sync: bool = False) -> None:
        """Write what is queued, on the calling thread."""
        with self._writing:
            num_left = len(self._queue)
            while num_left > 0 and self._queue:
                num_left -= self._write_some()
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

    def _write_some(self) -> int:
        """Take a long queue in parts, so that a slow disk is seen to make progress."""
        try:
            entries = self._queue.take(_WRITE_BYTES)
            self.recorder.record(entries, self._queue.note_progress)
            return len(entries)
        except BaseException as error:  # such as Ctrl-C; the entries are gone, so mark a gap
            self.recorder.fail(error)
            raise
        finally:
            self._queue.done()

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
            while self._queue and threading.main_thread().is_alive():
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
            self._queue.num_bytes < self._wake_bytes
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
