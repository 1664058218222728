"""The report: one page with its data, script and style inside it.

The data is deflated and in base64, so no text from the log ever meets the HTML parser; the script
puts it on the page only as text. The page's content security policy allows that one script and no
request of any kind.
"""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from kvstate.errors import InvalidArgument
from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import bytes_per_block
from kvstate.inspection.misses import FOR_ROOM, MEANINGS, UNAVOIDABLE, Cause
from kvstate.inspection.readable_log import Warn
from kvstate.inspection.report.chapters import Chapters
from kvstate.inspection.report.columns import Names, pack
from kvstate.inspection.report.events import REASONS, read_events
from kvstate.inspection.report.overview import overview_tables
from kvstate.inspection.scopes import scope_text
from kvstate.io.atomic import replacing
from kvstate.model.events import EVENT_TYPES

_SIGNATURE = b"<!doctype html>\n<!-- kvstate report -->"
_DATA = '<script type="text/plain" id="part-{}">{}</script>'
_SCRIPTS = ("data", "address", "elements", "charts", "period", "moment", "search", "main")


def check_destination(path: Path) -> None:
    if not path.absolute().parent.is_dir():
        raise InvalidArgument(f"cannot write {path}: its folder does not exist")
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) in (_SIGNATURE, b""):
                return
    raise InvalidArgument(f"{path} exists and is not a kvstate report; name another file")


def write_page(
    index: Index,
    path: Path,
    warnings: Sequence[str],
    warn: Warn,
    quoter: Quoter | None,
    show_salts: bool,
) -> None:
    names = Names({None: 0})
    events = read_events(index, names, warn)
    chapters = Chapters(index, names, events, quoter)
    parts = dict(chapters.parts())
    if quoter is not None:
        parts["texts"] = pack({"texts": chapters.branches.excerpts(quoter)}, {})
    tables = {**overview_tables(index, names, events), "branch": chapters.branches.table}
    facts = {
        **_facts(index, show_salts),
        "names": list(names),
        "chapters": chapters.starts,
        "warnings": list(warnings),
        "hasText": quoter is not None,
    }
    parts["overview"] = pack(facts, tables)
    assets = files(__package__).joinpath("assets")
    script = "".join(assets.joinpath(f"{part}.js").read_text("utf-8") for part in _SCRIPTS)
    page = Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        style=assets.joinpath("page.css").read_text("utf-8"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        data="\n".join(_DATA.format(k, _base64(v)) for k, v in parts.items()),
    )
    with replacing(path.resolve()) as draft:
        draft.write_bytes(page.encode())


def _facts(index: Index, show_salts: bool) -> dict[str, object]:
    facts, layout = index.facts, index.layout
    spaces = [{"groups": list(g), "ids": layout.groups[g[0]].num_ids} for g in layout.spaces]
    causes = [
        {"name": c, "meaning": MEANINGS[c], "forRoom": c in FOR_ROOM, "isNew": c in UNAVOIDABLE}
        for c in Cause
    ]
    return {
        "log": os.fsencode(index.reader.path.resolve().name).decode(errors="replace"),
        "now": facts.now,
        "began": 1000 * index.reader.header.wall_time_of(facts.first_time),
        "gaps": facts.gaps,
        "blockSize": layout.tokens_per_block,
        "numGroups": len(layout.groups),
        "spaces": spaces,
        "blockBytes": bytes_per_block(layout) if layout.arena else None,
        "recurrent": layout.recurrent,
        "causes": causes,
        "kinds": [kind.__name__ for kind in EVENT_TYPES],
        "reasons": REASONS,
        "scopes": [scope_text(scope) for scope in index.scopes(show_salts=show_salts)],
        "hidesSalts": not (show_salts or index.reader.header.redacted)
        and any(scope.salt for scope in index.history.scopes),
    }


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
