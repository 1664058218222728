"""Headless Chromium, driven over the pipe of its DevTools protocol."""

import base64
import json
import os
import select
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
]
PATIENCE = 300  # seconds
LOADED = """new Promise((done) => {
    const look = () => ["ready", "failed"].includes(document.body?.dataset.state)
        ? done(document.body.dataset.state) : setTimeout(look, 10);
    look();
})"""


class Browser:
    def __init__(self, profile):
        flags = [*FLAGS, f"--user-data-dir={profile}"] + ["--no-sandbox"] * (os.geteuid() == 0)
        on_its_descriptors = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'
        self._process = subprocess.Popen(
            ["sh", "-c", on_its_descriptors, "sh", CHROMIUM, *flags, "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._received, self._next_id, self.notices = b"", 0, []
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.resize(1280, 1100)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def call(self, method, **params):
        self._next_id += 1
        message = {"id": self._next_id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != self._next_id:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path):
        self.notices.clear()
        self.call("Page.navigate", url=path.absolute().as_uri())
        while not self.noticed("Page.loadEventFired"):
            self._read()
        assert self.run(LOADED) == "ready", self.text("#subtitle")

    def run(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, selector):
        return self.run(f"document.querySelector({json.dumps(selector)}).innerText")

    def slide_to(self, event):
        self.run(f"slider.value = {event}; slider.dispatchEvent(new Event('input'))")

    def search(self, by, query):
        self.run(f"byId('search-by').value = '{by}'; query.value = {json.dumps(query)}")
        self.run("document.querySelector('#search button').click()")
        return self.text("#results")

    def noticed(self, method):
        return [notice["params"] for notice in self.notices if notice.get("method") == method]

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def close(self):
        self._process.stdin.close()  # it ends when its pipe does
        try:
            self._process.wait(30)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def _read(self):
        while b"\0" not in self._received:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "no answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium ended"
            self._received += chunk
        message, self._received = self._received.split(b"\0", 1)
        self.notices.append(json.loads(message))
        return self.notices[-1]
