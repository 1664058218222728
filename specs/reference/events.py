"""Each event with its fields. A field's meaning is the comment beside it."""

from collections.abc import Iterator
from typing import Any

from kvstate.model import EVENT_TYPES
from specs.reference import source
from specs.reference.markdown import code, link, paragraphs, table

_MODULE = "kvstate.model.events"
# For fields that many events have, where they have no comment.
_USUAL = {
    "start": "The index of the first block within its sequence.",
    "blocks": "The ids of the blocks.",
    "scope": "The adapter and the salt.",
    "tokens": "The tokens in these blocks.",
    "media": "The media items that start in those tokens.",
    "priority": "The priority, from 0 to 100.",
    "duration": "How many seconds that priority lasts after each release, or `None` for ever.",
}


def parts() -> dict[str, str]:
    kinds = [source.find(f"{_MODULE}.{kind.__name__}") for kind in EVENT_TYPES]
    index = [
        (str(number), link(kind.name, kind.name), source.docstring(kind).split("\n\n")[0])
        for number, kind in enumerate(kinds)
    ]
    return {
        "index": table(("Code", "Event", "What happened"), index),
        "common": _fields(source.find(f"{_MODULE}.Event")),
        "events": paragraphs(*(part for kind in kinds for part in _section(kind))),
        "reasons": _choices("Reason"),
        "faults": _choices("StoreFault"),
    }


def _section(kind: Any) -> Iterator[str]:
    yield from (f"### {kind.name}", source.docstring(kind), _fields(kind))


def _fields(kind: Any) -> str:
    owners = [*(base for base in reversed(kind.mro()) if base.name != "Event"), kind]
    fields = [field for owner in owners for field in owner.members.values()]
    rows = [
        (code(field.name), code(field.annotation), source.meaning(field) or _usual(field))
        for field in fields
        if "property" not in field.labels
    ]
    return table(("Field", "Type", "Meaning"), rows)


def _usual(field: Any) -> str:
    if field.name not in _USUAL:
        raise ValueError(f"{field.path} needs a comment that says what it means")
    return _USUAL[field.name]


def _choices(name: str) -> str:
    """The values of a `Literal` that has one on each line."""
    alias = source.find(f"{_MODULE}.{name}")
    rows = [
        (code(value.strip("'")), source.sentence(source.comment(alias, line)))
        for line, value in enumerate(alias.value.slice.elements, alias.lineno + 1)
    ]
    return table(("Value", "Meaning"), rows)
