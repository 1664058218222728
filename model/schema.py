"""Events at the boundary: a readable JSON form, its validation and its JSON Schema.

All three derive from the structs' own fields. Tokens and block lists are lists of numbers, digests
are hex and tiers are names. A field that has a default may be left out, so an earlier release's
JSON stays valid. Validation checks types and ranges; whether an event may happen is the reference
model's question.
"""

from array import array
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from msgspec import Struct, structs
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

from .events import EVENT_TYPES, Event
from .terms import MAX_NAME_LENGTH, InvalidArgument, block_list, unpack_tokens

__all__ = ["event_from_json", "event_json_schema", "to_json"]

UNIONS = (UnionType, Union)  # the second is what `Literal[...] | None` makes
_INT32_MAX = (1 << 31) - 1
_WIDE_FIELDS = {
    "number",
    "sequence",
    "parent",
    "id",
    "reservation",
    "last_event",
    "expected_after",
    "chunk_bytes",
    "block_bytes",
    "offset",
}  # counters that only grow, and bytes
_LEAST = {"last_event": -1, "rank": -_INT32_MAX}
_after = cs.no_info_after_validator_function


def to_json(value: object) -> Any:
    """An event, a snapshot or a part of one, as values that `json.dumps` takes."""
    match value:
        case Struct():
            fields = {
                name: unpack_tokens(field) if name == "tokens" else to_json(field)
                for name, field in structs.asdict(value).items()
            }
            return {"kind": value.kind, **fields} if isinstance(value, Event) else fields
        case tuple():
            return [to_json(item) for item in value]
        case array():
            return value.tolist()
        case bytes():
            return value.hex()
        case Enum():
            return value.name.lower()
    return value


def event_from_json(value: Mapping[str, Any]) -> Event:
    """Turn the output of `to_json` back into an event. `InvalidArgument` names a bad field."""
    try:
        event: Event = _json_validator().validate_python(value)
    except ValidationError as error:
        raise InvalidArgument(f"not an event: {_describe(error)}") from None
    return event


def event_json_schema() -> dict[str, Any]:
    """The JSON Schema of an event's JSON form."""
    generator = GenerateJsonSchema()
    schema = generator.generate(_any_event())
    return {"$schema": generator.schema_dialect, "title": "kvstate event", **schema}


def _describe(error: ValidationError) -> str:
    """The first problem on one line. It quotes no values, which may be huge or private."""
    problem = error.errors(include_url=False, include_input=False)[0]
    return f"{'.'.join(map(str, problem['loc'])):.100}: {problem['msg']:.200}".removeprefix(": ")


def value_schema(hint: Any, name: str, form: Callable[[type, str], CoreSchema]) -> CoreSchema:
    """Checks the field `name`. `form` says how structs, enums, bytes and arrays are written."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in UNIONS:
        (inner,) = set(arguments) - {NoneType}
        return cs.nullable_schema(value_schema(inner, name, form))
    if origin is Literal:
        return cs.literal_schema(list(arguments))
    if origin is tuple:
        item = value_schema(arguments[0], name, form)
        return cs.tuple_schema([item], variadic_item_index=0, fail_fast=True)
    most = (1 << 63) - 1 if name in _WIDE_FIELDS else _INT32_MAX
    scalars: dict[type, CoreSchema] = {
        bool: cs.bool_schema(strict=True),
        int: cs.int_schema(strict=True, ge=_LEAST.get(name, 0), le=most),
        float: cs.float_schema(strict=True, allow_inf_nan=False),
        str: cs.str_schema(strict=True, max_length=MAX_NAME_LENGTH),
    }
    return scalars.get(hint) or form(hint, name)


@cache
def _json_validator() -> SchemaValidator:
    return SchemaValidator(_any_event())


def _any_event() -> CoreSchema:
    choices: dict[Any, CoreSchema] = {kind.__name__: _struct(kind) for kind in EVENT_TYPES}
    return cs.tagged_union_schema(choices, discriminator="kind")


def _struct(kind: type[Struct]) -> CoreSchema:
    names = kind.__struct_fields__
    fields = {
        field.name: cs.typed_dict_field(
            value_schema(field.type, field.name, _readable), required=field.required
        )
        for field in structs.fields(kind)
    }
    if issubclass(kind, Event):
        fields = {"kind": cs.typed_dict_field(cs.literal_schema([kind.__name__])), **fields}
    notes = {"title": kind.__name__}
    if kind.__doc__:
        notes["description"] = " ".join(kind.__doc__.split())  # Python 3.13 dedents docstrings
    members = cs.typed_dict_schema(
        fields, extra_behavior="forbid", metadata={"pydantic_js_updates": notes}
    )
    return _after(lambda given: kind(**{n: given[n] for n in names if n in given}), members)


def _readable(hint: type, name: str) -> CoreSchema:
    if issubclass(hint, Struct):
        return _struct(hint)
    if issubclass(hint, Enum):
        members = {item.name.lower(): item for item in hint}
        return _after(members.__getitem__, cs.literal_schema(list(members)))
    numbers = cs.list_schema(cs.int_schema(strict=True, ge=0, le=_INT32_MAX))
    if hint is array:
        return _after(block_list, numbers)
    if name == "tokens":
        return _after(lambda tokens: array("i", tokens).tobytes(), numbers)
    return _after(bytes.fromhex, cs.str_schema(strict=True, pattern="^([0-9a-f]{2})+$"))
