"""Writes the spec and the reference pages from the code. A test fails while they are stale."""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

from kvstate.model import EVENT_TYPES, Event, Phase, Rule, rules
from kvstate.model.effects import EFFECTS
from kvstate.model.lifecycle import LIFECYCLE, NEXT_PHASE
from kvstate.model.schema import event_json_schema
from specs import reference
from specs.driver import Check, failures
from specs.reference.markdown import names, paragraphs, table

FOLDER = Path(__file__).parent

_INTRODUCTION = """\
# The kvstate specification

<!-- Written by `python -m specs.generate`. Change the code, not this page. -->

The reference model in `model/` is the spec, and this page is generated from it. The events' JSON
form is in [events.schema.json](events.schema.json).
[Verification](../docs/internals/verification.md) says how the code is held to it.

## State

A cache has attention groups, and may have a recurrent one, whose blocks are states.
Each has its own blocks, on the device and on the host, and its own
tree with one root for each scope (adapter and salt). A *position* in the tree is reached from its
parent by one block's tokens and the media that start there. It usually has a block; behind a
sliding window it can outlive that block. A *sequence* is whatever holds blocks: a request, a beam,
a dummy, a pin or a transfer's hold. The order of eviction is the policy's, and is not state.
"""

# A test compares these names with the fields of the model's classes.
STATE = {
    "cache": {
        "layout": "Tokens per block, each group's sizes and window, and the rules for ids and hits",
        "groups": "One for each attention or recurrent group",
        "sequences": "The running ones, by id",
        "last_event": "The number of the last event; -1 before `Created`",
        "reservations": "The latest `Reserved` of each request that still runs",
        "bridge": "Where a `Bridged` has left a path, until the next event",
        "lineup": "The sequences with each fork beside its parent, to find a block's holders fast",
        "num_members": "How many sequences each reservation covers",
        "owners": "For each chunk of an arena, the group that owns it, if any",
        "num_chunks": "How many of an arena's chunks the device has now",
        "tenancy": "Each tenant's quota and cached blocks, from the first quota on",
    },
    "group": {
        "layout": "Its device blocks, its host blocks (whose ids follow them) and its window",
        "kind": "Which blocks a sequence still needs, and whether they need their ancestors",
        "tiers": "The ids that each tier may hand out",
        "space": "Columns by block, which groups that share their ids share",
        "places": "Columns by block, which are the group's own",
        "tree": "Columns by position, and an index of roots and of children other than the first",
    },
    "block": {
        "phase": "All begin blank",
        "holders": "How many tables list it or a duplicate of it",
        "position": "Its place in the tree, if it is cached",
        "twin_position": "For a duplicate, the place of the cached block that it stands for",
    },
    "position": {
        "parent": "The position above it, or its scope's root",
        "tokens": "Those that lead to it from its parent",
        "missing": "How much it lacks, if it is partly filled",
        "block": "Its block, if it has one",
        "priority": "That block's priority",
        "duration": "How long the priority lasts",
        "unwritten": "Whether a scheduled step has yet to write that block",
        "num_indirect": "How many of that block's holders list a duplicate instead",
        "num_children": "How many positions lie directly below it",
        "first_child": "One of those that is full and has no media",
        "spare": "A stack of the positions that are free again",
    },
    "sequence": {
        "request": "The name of its request or pin",
        "kind": "The reason of the event that began it",
        "scope": "Its adapter and salt",
        "storing": "Whether its blocks may enter the tree",
        "tables": "Its blocks in each group, with -1 behind a window",
        "counted": "Whether it belongs in the hit rate",
        "retention": "The priorities and durations that it asks for, by block",
        "expires_at": "When a pin ends",
        "reservation": "The one that covers it",
        "resumes_at": "Where its windows stand when it next computes",
        "num_reused_tokens": "The hit that admission claimed",
        "promised": "By group, the positions of that hit, until the sequence holds them",
        "promised_tail": "The tokens that a partly matching block must begin with",
    },
}


def documents() -> dict[Path, str]:
    sections = [_INTRODUCTION.strip(), _state(), _life_cycle(), _events(), _invariants()]
    return {
        FOLDER / "README.md": paragraphs(*sections) + "\n",
        FOLDER / "events.schema.json": json.dumps(event_json_schema(), indent=2) + "\n",
        **reference.pages(),
    }


def _state() -> str:
    rows = [
        (owner, f"`{name}`", meaning)
        for owner, fields in STATE.items()
        for name, meaning in fields.items()
    ]
    return table(("Of a", "Variable", "Meaning"), rows)


def _life_cycle() -> str:
    triggers: dict[tuple[Phase, Phase], list[str]] = defaultdict(list)
    for trigger, steps in NEXT_PHASE.items():
        for edge in steps.items():
            triggers[edge].append(trigger)
    arrows = [
        f"    {a.value} --> {b.value}: {', '.join(steps)}" for (a, b), steps in triggers.items()
    ]
    rows = [
        (f"`{trigger}`", *(steps[phase].value if phase in steps else "" for phase in Phase))
        for trigger, steps in NEXT_PHASE.items()
    ]
    return "\n".join(
        [
            "## The life cycle of a block\n",
            "A block is *blank*, *private* (held), *active* (held and in the tree) or *idle* (in",
            "the tree, and evictable). `release` is the step that its last holder takes.\n",
            "```mermaid\nstateDiagram-v2",
            f"    [*] --> {Phase[str(LIFECYCLE.initial)].value}",
            *arrows,
            "```\n",
            "A cell is the phase after the step; an empty one breaks `life-cycle`.\n",
            table(("Step", *(f"From {phase.value}" for phase in Phase)), rows),
        ]
    )


def _events() -> str:
    common = Event.__struct_fields__
    rows = [
        (f"`{kind.__name__}`", names(kind.__struct_fields__[len(common) :]), *_contract(kind))
        for kind in EVENT_TYPES
    ]
    return (
        f"## Events\n\nEvery event has {names(common)}.\nOne that breaks its precondition raises "
        "`InvariantViolation` and changes nothing.\n\n"
        + table(("Event", "Own fields", "Requires", "Effect"), rows)
    )


def _contract(kind: type[Event]) -> tuple[str, ...]:
    text = " ".join((inspect.getdoc(EFFECTS[kind]) or "").split())
    found = re.fullmatch(r"Requires: (.+) Effect: (.+)", text)
    if found is None:
        raise ValueError(f"the effect of {kind.__name__} must state 'Requires:' and 'Effect:'")
    return tuple(part[0].upper() + part[1:] for part in found.groups())


def _invariants() -> str:
    return "\n".join(
        [
            "## Invariants\n",
            "The model checks these on each event (`fold`) or on a whole state (`check_state`).",
            "An `InvariantViolation` carries the name.\n",
            table(("Rule", "Meaning"), [(f"`{rule}`", rules.MEANING[rule]) for rule in Rule]),
            "\n## Checks of the manager\n",
            "Legal events can still be the wrong answer to a call. The driver in `specs/driver`",
            "checks these as well, and a `CheckFailed` carries the name.\n",
            table(("Check", "Meaning"), [(f"`{c}`", failures.MEANING[c]) for c in Check]),
        ]
    )


if __name__ == "__main__":
    for path, text in documents().items():
        path.write_text(text)
        print(f"wrote {path}")
