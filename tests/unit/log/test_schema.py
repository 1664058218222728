import json

import pytest

from kvstate import InvalidArgument
from kvstate.model import EVENT_TYPES, Stored
from kvstate.model.schema import event_from_json, event_json_schema, to_json
from tests.unit.log.support import record

STORED = {
    "kind": "Stored",
    "number": 3,
    "time": 1.5,
    "request": "r1",
    "sequence": 0,
    "reason": "commit",
    "group": 0,
    "tier": "device",
    "start": 0,
    "blocks": [4, 7],
    "parent": None,
    "scope": {"lora": "sql", "salt": None},
    "tokens": [1, 2, 300],
    "media": [{"start": 0, "end": 2, "digest": "00ff"}],
    "priority": 35,
    "duration": None,
    "replaced": [],
}


def test_the_json_form_is_readable():
    event = event_from_json(STORED)
    assert isinstance(event, Stored)
    assert (event.blocks.tolist(), event.media[0].digest) == ([4, 7], b"\x00\xff")
    assert event.tokens == b"\x01\0\0\0\x02\0\0\0\x2c\x01\0\0"
    assert to_json(event).items() >= STORED.items()


def test_real_events_survive_json():
    for event in record(None, num_steps=100)[0]:
        assert event_from_json(json.loads(json.dumps(to_json(event)))) == event


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("kind", "Melted"),
        ("number", -1),
        ("number", "3"),
        ("start", True),
        ("time", float("nan")),
        ("reason", "boredom"),
        ("tier", 0),
        ("blocks", [1.5]),
        ("tokens", [1 << 31]),
        ("scope", {"lora": "", "salt": None}),
        ("media", [{"start": 2, "end": 1, "digest": "00"}]),
        ("media", [{"start": 0, "end": 1, "digest": "xyz"}]),
        ("colour", "red"),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(InvalidArgument, match=field):
        event_from_json({**STORED, field: value})


def test_the_schema_has_every_field_of_every_event():
    schema = json.loads(json.dumps(event_json_schema()))
    by_kind = {choice["title"]: choice for choice in schema["oneOf"]}
    assert list(by_kind) == [kind.__name__ for kind in EVENT_TYPES]
    for kind in EVENT_TYPES:
        assert list(by_kind[kind.__name__]["properties"]) == ["kind", *kind.__struct_fields__]
    fields = by_kind["Stored"]["properties"]
    assert fields["tokens"]["items"] == {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
    assert fields["tier"]["enum"] == ["device", "host"]
