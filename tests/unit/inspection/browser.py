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
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "Home": 36, "ArrowRight": 39, "ArrowDown": 40}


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

    def call(self, method, *, of_page=True, **params):
        self._next_id += 1
        message = {"id": self._next_id, "method": method, "params": params}
        message |= self._session if of_page else {}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != self._next_id:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path, view=""):
        for address in ("about:blank", path.absolute().as_uri() + view):
            self.notices.clear()
            self.call("Page.navigate", url=address)
            while not self.noticed("Page.loadEventFired"):
                self._read()
        self.settle()

    def settle(self):
        assert self.run(LOADED) == "ready", self.text("#subtitle")

    def run(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, selector):
        return self.run(f"document.querySelector({json.dumps(selector)}).innerText")

    def rows(self, selector):
        cells = "(row) => [...row.cells].map((cell) => cell.innerText)"
        return self.run(f"[...document.querySelectorAll('{selector} tbody tr')].map({cells})")

    def box(self, selector, text=""):
        """Scrolls to the first such element that has the text; gives its left, top and size."""
        return self.run(f"""(() => {{
            const node = [...document.querySelectorAll({json.dumps(selector)})]
                .find((node) => node.textContent.includes({json.dumps(text)}));
            node.scrollIntoView({{ block: "center" }});
            const {{ x, y, width, height }} = node.getBoundingClientRect();
            return [x, y, width, height];
        }})()""")

    def mouse(self, kind, x, y):
        button = {"button": "left", "clickCount": 1} if kind != "Moved" else {}
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, **button)
        self.settle()

    def click(self, selector, text=""):
        x, y, width, height = self.box(selector, text)
        for kind in ("Pressed", "Released"):
            self.mouse(kind, x + width / 2, y + height / 2)

    def press(self, key):
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)
        self.settle()

    def enter(self, box, text):
        self.run(f"byId('{box}').focus(); byId('{box}').select()")
        self.call("Input.insertText", text=str(text))
        self.press("Enter")

    def search(self, query):
        self.enter("query", query)
        return self.text("#results")

    def back(self):
        self.run("new Promise((done) => { addEventListener('popstate', done); history.back(); })")
        self.settle()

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
