"""Prints pip constraints that hold each dependency of users at its lower bound in pyproject.toml.

torch keeps its version in constraints.txt, since each other one is gigabytes to download.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
optional = project["optional-dependencies"]
extras = [optional[name] for name in optional if name not in ("dev", "docs")]
for requirements in project["dependencies"], *extras:
    for requirement in requirements:
        bound = re.match(r"([\w.-]+)[^;]*?(?:>=|==|~=)\s*([\w.]+)", requirement)
        if bound is None:
            raise SystemExit(f"{requirement} has no lower bound in pyproject.toml")
        if bound[1] != "torch":
            print(f"{bound[1]}=={bound[2]}")
print(re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.M)[0])
