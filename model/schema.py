"""Events at the boundary: validation, a readable JSON form and its JSON Schema.

All three derive from the structs' own fields. A value has two outside forms. In the packed one,
which logs use, tokens and block lists are little-endian int32 bytes. In the JSON one they are lists
of numbers, digests are hex and tiers are names. Validation checks types and ranges; whether an
event may happen is the reference model's question.
"""

from array import array
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct, structs
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

from .events import EVENT_TYPES, Event
from .terms import MAX_NAME_LENGTH, TOKEN_BYTES, InvalidArgument, block_list, unpack_tokens

__all__ = ["event_from_json", "event_json_schema", "to_json"]

_INT32_MAX = (1 << 31) - 1
_WIDE_FIELDS = {"number", "sequence", "parent", "id", "last_event"}  # counters that only grow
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
    """The event that `to_json` gave this form. Raises `InvalidArgument` with the field at fault."""
    try:
        event: Event = _json_validator().validate_python(value)
    except ValidationError as error:
        raise InvalidArgument(f"not an event: {describe(error)}") from None
    return event


def event_json_schema() -> dict[str, Any]:
    """The JSON Schema of an event's JSON form."""
    generator = GenerateJsonSchema()
    schema = generator.generate(_any_event())
    return {"$schema": generator.schema_dialect, "title": "kvstate event", **schema}


@cache
def row_validator(kind: type[Event]) -> Callable[[object], tuple[Any, ...]]:
    """Checks an event's packed fields, given in order, and returns them ready for `kind(*row)`."""
    fields = [_schema(field.type, field.name, packed=True) for field in structs.fields(kind)]
    return SchemaValidator(cs.tuple_schema(fields)).validate_python


@cache
def packed_validator(kind: type[Struct]) -> Callable[[object], Any]:
    """Checks a struct's packed fields, given by name, and returns the struct."""
    return SchemaValidator(_struct(kind, packed=True)).validate_python


def describe(error: ValidationError, row_of: type[Event] | None = None) -> str:
    """The first problem on one line. It quotes no values, which may be huge or private."""
    problem = error.errors(include_url=False, include_input=False)[0]
    place = list(problem["loc"])
    if row_of is not None and place:
        place[:1] = [row_of.__name__, row_of.__struct_fields__[int(place[0])]]
    return f"{'.'.join(map(str, place)):.100}: {problem['msg']:.200}".removeprefix(": ")


@cache
def _json_validator() -> SchemaValidator:
    return SchemaValidator(_any_event())


def _any_event() -> CoreSchema:
    choices: dict[Any, CoreSchema] = {
        kind.__name__: _struct(kind, packed=False) for kind in EVENT_TYPES
    }
    return cs.tagged_union_schema(choices, discriminator="kind")


def _struct(kind: type[Struct], *, packed: bool) -> CoreSchema:
    fields = {
        field.name: cs.typed_dict_field(_schema(field.type, field.name, packed=packed))
        for field in structs.fields(kind)
    }
    names = tuple(fields)
    if issubclass(kind, Event):
        fields = {"kind": cs.typed_dict_field(cs.literal_schema([kind.__name__])), **fields}
    notes = {"title": kind.__name__}
    if kind.__doc__:
        notes["description"] = kind.__doc__
    members = cs.typed_dict_schema(
        fields, extra_behavior="forbid", metadata={"pydantic_js_updates": notes}
    )
    return _after(lambda values: kind(*map(values.__getitem__, names)), members)


def _schema(hint: Any, name: str, *, packed: bool) -> CoreSchema:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        (inner,) = set(arguments) - {NoneType}
        return cs.nullable_schema(_schema(inner, name, packed=packed))
    if origin is Literal:
        return cs.literal_schema(list(arguments))
    if origin is tuple:
        return cs.tuple_schema([_schema(arguments[0], name, packed=packed)], variadic_item_index=0)
    if issubclass(hint, Struct):
        return _struct(hint, packed=packed)
    if issubclass(hint, Enum):
        members = {item.value if packed else item.name.lower(): item for item in hint}
        return _after(members.__getitem__, cs.literal_schema(list(members)))
    if hint in (array, bytes):
        return _packed_run(hint, name) if packed else _readable_run(hint, name)
    most = (1 << 63) - 1 if name in _WIDE_FIELDS else _INT32_MAX
    scalars: dict[type, CoreSchema] = {
        bool: cs.bool_schema(strict=True),
        int: cs.int_schema(strict=True, ge=-1 if name == "last_event" else 0, le=most),
        float: cs.float_schema(strict=True, allow_inf_nan=False),
        str: cs.str_schema(strict=True, max_length=MAX_NAME_LENGTH),
    }
    return scalars[hint]


def _packed_run(hint: type, name: str) -> CoreSchema:
    raw = cs.bytes_schema(strict=True)
    if hint is array:
        return _after(partial(array, "i"), raw)
    return _after(_whole_tokens, raw) if name == "tokens" else raw


def _readable_run(hint: type, name: str) -> CoreSchema:
    numbers = cs.list_schema(cs.int_schema(strict=True, ge=0, le=_INT32_MAX))
    if hint is array:
        return _after(block_list, numbers)
    if name == "tokens":
        return _after(lambda tokens: array("i", tokens).tobytes(), numbers)
    return _after(bytes.fromhex, cs.str_schema(strict=True, pattern="^([0-9a-f]{2})+$"))


def _whole_tokens(packed: bytes) -> bytes:
    if len(packed) % TOKEN_BYTES:
        raise ValueError(f"{len(packed)} bytes are not a whole number of tokens")
    return packed
