"""Time a report in Chromium, as docs/figures.md does.

python -m tests.benchmarks.open_page PAGE
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.unit.inspection.browser import Browser

STEPS = {
    "choose a period": "{ start: middle, stop: middle + 20000, at: middle }",
    "step to the next event": "{ at: middle + 1 }",
    "jump to another moment": "{ at: middle >> 1 }",
    "find a request": "{ find: report.log.names[report.log.names.length >> 1] }",
    "find a block": "{ find: 'block 100' }",
}


def timed(browser, name, action, *arguments):
    """Also the CPU time of the page's process, which a busy machine alters less."""

    def cpu():
        processes = browser.call("SystemInfo.getProcessInfo", of_page=False)["processInfo"]
        return sum(process["cpuTime"] for process in processes if process["type"] == "renderer")

    before, began = cpu(), time.perf_counter()
    action(*arguments)
    browser.run("new Promise(requestAnimationFrame)")
    print(f"{name}: {time.perf_counter() - began:.2f} s, {cpu() - before:.2f} s of CPU")


def measure(page):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = Browser(profile)
        time.sleep(5)  # Chromium goes on starting after it first answers
        timed(browser, "open", browser.open, page)
        browser.run("const middle = report.log.now >> 1")
        for name, changes in STEPS.items():
            timed(browser, name, browser.run, f"report.go({changes})")
        browser.close()


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
