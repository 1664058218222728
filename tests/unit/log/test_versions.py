"""The structs are not the format: they may grow, if the table of formats grows with them."""

from typing import get_args, get_type_hints

import pytest
from msgspec import Struct, msgpack

from kvstate import UnreadableInput
from kvstate.log.format.upgrade import read_struct
from kvstate.log.format.versions import FORMATS, KINDS, Format, history_of
from kvstate.model import EVENT_TYPES, Event, Snapshot, Tier

STAMP = [5, 1.5, None, None, "drop", 0, 0]


def stored_structs():
    found, hints = set(), [*EVENT_TYPES, Snapshot]
    for hint in hints:
        hints += get_args(hint)
        if isinstance(hint, type) and issubclass(hint, Struct) and hint not in found:
            found.add(hint)
            hints += get_type_hints(hint).values()
    return sorted(found, key=lambda kind: kind.__name__)


@pytest.mark.parametrize("kind", stored_structs())
def test_the_newest_format_has_the_fields_of_the_struct(kind):
    first, added = history_of(kind)
    assert (*first, *added) == kind.__struct_fields__, "add the change to FORMATS, as a new format"


def test_kinds_are_listed_in_the_order_of_their_codes():
    assert KINDS == EVENT_TYPES


def test_only_what_redaction_knows_of_has_secrets():
    secrets = {"tokens", "scope", "media", "salt", "digest", "tenant"}
    assert {kind.__name__ for kind in stored_structs() if secrets & {*kind.__struct_fields__}} == {
        *("Admitted", "Stored", "Deduplicated", "Moved", "Advanced", "Bridged", "Rematched"),
        *("Checkpointed", "Saved", "Loaded", "StoreFailed", "Forgotten"),
        *("RunView", "SequenceView", "ReuseScope", "Media", "Quota"),
    }, "teach the Redactor the new struct, and then list it here"


class Part(Struct, frozen=True):
    size: int
    doubled: int = 0


class Grown(Event, frozen=True):
    parts: tuple[Part, ...]
    counted: bool = False
    unlisted: str = "its default"


@pytest.fixture
def two_more_formats(monkeypatch):
    rows = {Grown: "number time request sequence reason group tier parts", Part: "size"}
    added = {Grown: {"counted": True}, Part: {"doubled": lambda old: 2 * old["size"]}}
    monkeypatch.setitem(FORMATS, 98, Format(rows, {}))
    monkeypatch.setitem(FORMATS, 99, Format({}, added))


@pytest.mark.usefixtures("two_more_formats")
def test_an_older_row_gets_the_values_that_the_table_gives_it():
    def read(*fields):
        return read_struct(Grown, msgpack.encode([*STAMP, *fields]))

    stamp = [*STAMP[:-1], Tier.DEVICE]
    assert read([{"size": 3}]) == Grown(*stamp, (Part(3, 6),), True, "its default")
    assert read([{"size": 3, "doubled": 1}], False) == Grown(*stamp, (Part(3, 1),), False)
    for fields in ([], [[{}]], [[{"size": 3, "colour": 1}]], [[], False, "more"], [[{"size": -1}]]):
        with pytest.raises(UnreadableInput):
            read(*fields)
