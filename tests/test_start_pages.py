"""The manual's first pages show what their examples really give."""

import re
from pathlib import Path

from kvstate import SequenceHandle
from kvstate.log import LogReader
from kvstate.model import unpack_tokens

START = Path(__file__).parent.parent / "docs/start"
PHASES = {(0, 0): "blank", (1, 0): "private", (1, 1): "active", (0, 1): "idle"}


def steps_of(name):
    """Each piece of code, with the text that the page shows right after it."""
    pattern = r"^```python\n((?s:.*?))^```\n(?:\n```text\n([^`]*)```)?"
    return re.findall(pattern, (START / name).read_text(), re.M)


def test_the_first_cache_prints_what_the_page_shows(tmp_path, monkeypatch, capsys, run_cli):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in steps_of("first-cache.md"):
        exec(code, names)
        assert capsys.readouterr().out == shown
    assert run_cli("why", "run.kvlog", "second")[1] in (START / "first-cache.md").read_text()


def test_one_request_is_drawn_as_it_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, num_events, num_drawings = {}, 0, 0
    for code, shown in steps_of("one-request.md"):
        exec(code, names)
        events = list(LogReader("run.kvlog").events(num_events))
        num_events += len(events)
        if shown:
            handles = [each for each in names.values() if isinstance(each, SequenceHandle)]
            running = [each for each in handles if not each.is_released]
            assert shown == drawing(events, names["cache"].snapshot(), running)
            num_drawings += 1
    assert num_drawings == 7


def drawing(events, snapshot, running):
    held = contents((each.block_ids, each.tokens) for each in running)
    cached = contents((run.blocks, unpack_tokens(run.tokens)) for run in snapshot.runs)
    blocks = range(snapshot.layout.num_device_blocks)
    lines = [
        "events  " + (", ".join(map(words_for, events)) or "none"),
        "",
        "pool    " + "  ".join(box(block, cached | held) for block in blocks),
        "        " + "".join(f"{PHASES[block in held, block in cached]:9}" for block in blocks),
        "",
        "tree    root",
        *branches(snapshot.runs, None, " " * 8, cached),
    ]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def contents(chains):
    return {
        block: bytes(tokens[4 * index :][:4]).decode()
        for blocks, tokens in chains
        for index, block in enumerate(blocks)
    }


def box(block, texts):
    return f"{block}[{texts.get(block, ''):4}]"


def words_for(event):
    if event.kind == "Copied":
        return f"Copied {event.source} to {event.target}"
    return " ".join([event.kind, *map(str, getattr(event, "blocks", ()))])


def branches(runs, parent, indent, texts):
    children = [index for index, run in enumerate(runs) if run.parent == parent]
    for index in children:
        fork, below = ("└── ", "    ") if index == children[-1] else ("├── ", "│   ")
        yield indent + fork + " ".join(box(block, texts) for block in runs[index].blocks)
        yield from branches(runs, index, indent + below, texts)
