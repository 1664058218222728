"""Real servers on loopback, and shorthand for tests of stores."""

import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from kvstate.stores import FolderStore, PrefixStore
from kvstate.transfer import Prefix
from tests.unit.gpu.support import make_cache, run

PROMPT = list(range(1, 31))
PATIENT = 60  # seconds; a deadline that a busy machine does not miss


def attach(place, *arguments, model="m@1", max_queue_bytes=1 << 30, **settings):
    cache = make_cache(*arguments, **settings)
    options = {"model": model, "deadline": PATIENT, "max_queue_bytes": max_queue_bytes}
    return cache, PrefixStore(cache, place, **options)


def publish(place, *prompts, scope=None, media=(), **settings):
    """Compute and save the prompts in a cache that then ends."""
    cache, store = attach(place, **settings)
    with cache:
        for prompt in prompts:
            run(cache, prompt, scope, media=media)
            store.save(Prefix(prompt, scope, media))
        assert store.flush()


def serve(cache, store, prompt, scope=None, media=()):
    """The tokens reused after a prefetch, whose KV is checked."""
    store.prefetch(prompt, scope, media=media).finish()
    return run(cache, prompt, scope, media=media)


def restart(place, prompt, scope=None, media=(), **settings):
    cache, store = attach(place, **settings)
    with cache:
        return serve(cache, store, prompt, scope, media)


def failures(cache):
    return {cause: count for cause, count in cache.stats().store_failures.items() if count}


def objects(folder, *, markers=False):
    """From the least recently used."""
    files = Path(folder, "kvstate-store", "objects").iterdir()
    chosen = (path for path in files if path.name.startswith("marker-") == markers)
    return sorted(chosen, key=lambda path: path.stat().st_mtime_ns)


class GatedStore(FolderStore):
    """While `open` is clear, it hangs in the named call; in `get_into`, after so many blocks."""

    def __init__(self, path, hangs_in, after=0):
        super().__init__(path)
        self.open, self.reached = threading.Event(), threading.Event()
        self._hangs_in, self._num_left = hangs_in, after

    def _gate(self, call):
        if call == self._hangs_in:
            self.reached.set()
            assert self.open.wait(PATIENT)

    def get_into(self, items):
        for item in items:
            if item[0].startswith("marker-"):
                self._gate("markers")
            elif (left := self._num_left) <= 0:
                self._gate("get_into")
            else:
                self._num_left = left - 1
            yield from super().get_into([item])

    def put(self, items):
        self._gate("put")
        super().put(items)

    def delete(self, keys):
        self._gate("delete")
        super().delete(keys)


_ports = count(random.SystemRandom().randrange(15_000, 30_000))


def free_port():
    """Below those that the kernel gives to clients, which could take it before its server does."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


class Server:
    def __init__(self, command, port, folder):
        self.port, self._command, self._folder = port, list(map(str, command)), folder
        self.start()

    def start(self):
        with (log := Path(self._folder, "server.log")).open("w") as output:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=output, stderr=output
            )
        while True:
            assert self._process.poll() is None, f"it did not start: {log.read_text()[-1000:]}"
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.01)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip(f"needs {' or '.join(names)} on the PATH")
    return found


@contextmanager
def valkey_server(folder, *options):
    port, binary = free_port(), program("valkey-server", "redis-server")
    command = [binary, "--bind", "127.0.0.1", "--port", port, "--save", "", *options]
    server = Server(command, port, folder)
    server.url = f"valkey://127.0.0.1:{port}"
    try:
        yield server
    finally:
        server.stop()
