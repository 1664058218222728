"""The manual's reference pages, from the code's docstrings, comments and help texts.

A page is its template in `templates/`, with each `$name` filled in by the module of the same name.
"""

from pathlib import Path
from string import Template

from specs.reference import api, cli, events, metrics

_FOLDER = Path(__file__).parent
_NOTE = "<!-- Written by `make generate`. Change the code or specs/reference, not this page. -->"


def pages() -> dict[Path, str]:
    found = {}
    for module in api, cli, events, metrics:
        name = f"{module.__name__.rpartition('.')[2]}.md"
        template = Template((_FOLDER / "templates" / name).read_text())
        title, body = template.substitute(module.parts()).split("\n", 1)
        found[_FOLDER.parents[1] / "docs/reference" / name] = f"{title}\n\n{_NOTE}\n{body}"
    return found
