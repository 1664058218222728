"""A real `vllm serve` on loopback, with kvstate as its cache manager."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

SCHEDULER = "kvstate.adapters.vllm.Scheduler"
PRIVATE = {  # no telemetry, and vLLM's inner sockets on loopback
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PATIENCE_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerFailed(Exception):
    """Holds what the server printed."""


class Server:
    """Runs within `with`. Keywords become flags: `max_model_len=8` is `--max-model-len 8`."""

    def __init__(self, model, output, kvstate, **flags):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.output, self._is_stopped = Path(output), False
        flags = {
            "scheduler_cls": SCHEDULER,
            "additional_config": {"kvstate": kvstate},
            "host": "127.0.0.1",
            "port": self.port,
            "enable_prompt_tokens_details": True,
            "dtype": "float32",
            "enforce_eager": True,
            **flags,
        }
        self.command = ["vllm", "serve", str(model)]
        for name, value in flags.items():
            self.command.append("--" + name.replace("_", "-"))
            if value is not True:
                self.command.append(json.dumps(value) if isinstance(value, dict) else str(value))

    def __enter__(self):
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name("vllm"), *self.command[1:]],
                env={**os.environ, **PRIVATE},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its process group holds only what it starts
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """SIGTERM, as from a supervisor. Whatever it leaves running is then killed."""
        if self._is_stopped:
            return
        self._is_stopped = True
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _wait_until_ready(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise ServerFailed(self.output.read_text())

    def get(self, path, data=None, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        with _DIRECT.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    def post(self, path, headers=None, **body):
        return json.loads(self.get(path, json.dumps(body).encode(), headers))


def cached_tokens(reply):
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
