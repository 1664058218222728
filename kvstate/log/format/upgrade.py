"""From a stored row of any format to today's struct.

msgspec parses a row against its frozen shape, so a malformed record is refused at its first wrong
byte and not after it has been unpacked. pydantic then checks the values. Since formats only add,
the fields that a row lacks are those that came after it, and they get an older log's values.
"""

from array import array
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import astuple
from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

from kvstate.errors import UnreadableInput
from kvstate.log.format.versions import history_of
from kvstate.model import Event
from kvstate.model.schema import UNIONS, value_schema
from kvstate.model.terms import TOKEN_BYTES

_after = cs.no_info_after_validator_function


def parse(payload: bytes | memoryview | msgspec.Raw, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    try:
        return decoder.decode(payload)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableInput(f"the record is malformed: {error!s:.200}") from None


@cache
def row_decoder(kind: type) -> msgspec.msgpack.Decoder[Any]:
    """Parses a stored row: an array for an event, and a map for any other struct."""
    return msgspec.msgpack.Decoder(_row_type(kind))


def upgrade(kind: type, row: Struct) -> Any:
    """The struct that a parsed row stands for. Raises `UnreadableInput`."""
    stored = astuple(row)
    if stored[-1] is UNSET:
        stored = stored[: -stored.count(UNSET)]
    try:
        return _builder(kind, len(stored))(stored)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        place = [row.__struct_fields__[int(index)] for index in problem["loc"][:1]]
        raise UnreadableInput(
            f"{'.'.join([kind.__name__, *place])}: {problem['msg']:.200}"
        ) from None


def read_struct(kind: type, payload: bytes | msgspec.Raw) -> Any:
    return upgrade(kind, parse(payload, row_decoder(kind)))


@cache
def _row_type(kind: type) -> Any:
    (first, added), hints = history_of(kind), get_type_hints(kind)
    is_event = issubclass(kind, Event)
    shapes = {name: _shape(hints[name]) for name in (*first, *added)}
    if is_event and "tokens" in shapes:
        shapes["tokens"] |= tuple[int, int]  # a place among the record's prompts
    fields: list[Any] = [(name, shapes[name]) for name in first]
    fields += [(name, shapes[name], UNSET) for name in added]
    return msgspec.defstruct(
        kind.__name__, fields, array_like=is_event, forbid_unknown_fields=True, gc=False
    )


def _shape(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in UNIONS:
        (inner,) = set(arguments) - {NoneType}
        return _shape(inner) | None
    if origin is tuple:
        return list[_shape(arguments[0])]  # type: ignore[misc]
    if origin is not None or issubclass(hint, Enum):
        return int | str
    if issubclass(hint, Struct):
        return _row_type(hint)
    return bytes if hint is array else hint


@cache
def _builder(kind: Any, num_stored: int) -> Callable[[tuple[Any, ...]], Any]:
    """Checks the values of a row of this length, adds those that came later, and builds it."""
    (first, added), hints = history_of(kind), get_type_hints(kind)
    names = [*first, *added]
    values = cs.tuple_schema([value_schema(hints[n], n, _packed) for n in names[:num_stored]])

    def by_name(stored: tuple[Any, ...]) -> Any:
        fields = dict(zip(names, stored))
        for name in names[num_stored:]:
            older = added[name]
            fields[name] = older(fields) if callable(older) else older
        return kind(**fields)

    is_current = tuple(names[:num_stored]) == kind.__match_args__ and num_stored == len(names)
    build = (lambda stored: kind(*stored)) if is_current else by_name
    return SchemaValidator(_after(build, values)).validate_python


def _packed(hint: type, name: str) -> CoreSchema:
    """Tokens and block lists are little-endian int32 bytes, and an enum is its value."""
    if issubclass(hint, Struct):
        return cs.no_info_plain_validator_function(partial(upgrade, hint))
    if issubclass(hint, Enum):
        members = {item.value: item for item in hint}
        return _after(members.__getitem__, cs.literal_schema(list(members)))
    raw = cs.bytes_schema(strict=True)
    if hint is array:
        return _after(partial(array, "i"), raw)
    return _after(_whole_tokens, raw) if name == "tokens" else raw


def _whole_tokens(packed: bytes) -> bytes:
    if len(packed) % TOKEN_BYTES:
        raise ValueError(f"{len(packed)} bytes are not a whole number of tokens")
    return packed
