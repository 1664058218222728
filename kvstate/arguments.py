"""Checks on what callers pass in. Tokens leave here packed, as events carry them."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Real
from operator import index
from typing import Any, Protocol, TypeAlias, TypeVar
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument, InvalidSequence, InvalidTokens
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, check_count, check_name

T = TypeVar("T")

MAX_TOKEN = (1 << 31) - 1
NO_BOUNDARIES: tuple[int, ...] = ()
UNSCOPED = ReuseScope()
_ENDLESS = 1e30  # seconds; a bound that every kind of float can be compared with
_INT32 = np.dtype(np.int32)
_SHORT_BYTES = 4096  # up to here, looking at the sign bytes is faster than a numpy call


class Tensor(Protocol):
    def __len__(self) -> int: ...
    def numpy(self) -> NDArray[Any]: ...


Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | Tensor


def pack_tokens(tokens: Tokens, limit: int) -> bytes:
    """Tokens as little-endian int32, or `InvalidTokens` naming the first bad one."""
    if isinstance(tokens, np.ndarray):
        return _pack_array(tokens, limit)
    if isinstance(tokens, (list, tuple, range)):
        return _pack_integers(tokens, limit)
    if isinstance(tokens, array):
        return _pack_array(np.asarray(tokens), limit)
    if hasattr(tokens, "numpy"):
        try:
            values = tokens.numpy()
        except (TypeError, RuntimeError) as error:
            raise InvalidTokens(
                f"a tensor of tokens must be integers on the CPU: {error}"
            ) from None
        return _pack_array(values, limit)
    if isinstance(tokens, Sequence) and not isinstance(tokens, (str, bytes, bytearray)):
        return _pack_integers(tokens, limit)
    raise InvalidTokens(
        "tokens must be integer ids in a list, an array, a numpy array or a CPU tensor, "
        f"not {type(tokens).__name__}"
    )


def pack_prompt(tokens: Tokens, limit: int) -> bytes:
    packed = pack_tokens(tokens, limit)
    if not packed:
        raise InvalidTokens("a prompt needs at least one token")
    return packed


def check_length(num_tokens: int, limit: int) -> None:
    if num_tokens > limit:
        raise InvalidTokens(
            f"{num_tokens:,} tokens are more than the limit of {limit:,} for one sequence; "
            "shorten it or raise CacheConfig.max_tokens"
        )


def _pack_array(tokens: NDArray[Any], limit: int) -> bytes:
    if type(tokens) is not np.ndarray and isinstance(tokens, np.ma.MaskedArray):
        raise InvalidTokens("a masked array has no tokens where it is masked; fill or compress it")
    if tokens.ndim != 1:
        raise InvalidTokens(f"tokens must be one flat run, but their shape is {tokens.shape}")
    if not 0 < len(tokens) <= limit:
        check_length(len(tokens), limit)
        return b""
    if tokens.dtype is not _INT32:
        if tokens.dtype.kind not in "iu":
            raise InvalidTokens(f"tokens must be integers, not {tokens.dtype}")
        if tokens.item(tokens.argmax()) > MAX_TOKEN:
            raise _first_bad(tokens.tolist())
    # Copying first brings the tokens into the processor's cache, faster than the search would.
    packed = (tokens if tokens.dtype is _INT32 else tokens.astype(_INT32)).tobytes()
    if tokens.item(tokens.argmin()) < 0:
        raise _first_bad(tokens.tolist())
    return packed


def _pack_integers(tokens: Sequence[Any], limit: int) -> bytes:
    check_length(len(tokens), limit)
    values = array("I")  # converts four times as fast as "i"
    try:
        values.fromlist(tokens if type(tokens) is list else list(tokens))
    except (TypeError, OverflowError):
        raise _first_bad(tokens) from None
    packed = values.tobytes()
    if len(packed) > _SHORT_BYTES:
        in_range = bool(np.frombuffer(packed, _INT32).min() >= 0)
    else:
        in_range = packed[TOKEN_BYTES - 1 :: TOKEN_BYTES].isascii()
    if not in_range:
        raise _first_bad(tokens)
    return packed


def _first_bad(tokens: Iterable[Any]) -> InvalidTokens:
    for position, token in enumerate(tokens):
        try:
            value = index(token)
        except TypeError:
            fault = "nested" if hasattr(token, "__len__") else "not an integer"
            fault = "text" if isinstance(token, (str, bytes)) else fault
            return InvalidTokens(
                f"token {position} is {fault} ({type(token).__name__}); "
                "tokens must be one flat run of integer ids"
            )
        if not 0 <= value <= MAX_TOKEN:
            fault = "negative" if value < 0 else "too large"
            shown = value if value.bit_length() < 128 else f"{value.bit_length()} bits"
            return InvalidTokens(
                f"token {position} is {fault} ({shown}); ids go from 0 to {MAX_TOKEN}"
            )
    return InvalidTokens("tokens must be one flat run of integer ids")


def check_sequences(sequences: Iterable[T]) -> list[T]:
    try:
        return list(sequences)
    except TypeError:
        raise InvalidSequence(f"expected a list of sequences, not {sequences!r:.60}") from None


def check_list(what: str, values: Iterable[T]) -> list[T]:
    """Text is refused, since its characters would pass for items."""
    try:
        items = None if isinstance(values, (str, bytes)) else iter(values)
    except TypeError:
        items = None
    if items is None:
        raise InvalidArgument(f"expected a list of {what}, not {values!r:.60}")
    return list(items)


def check_indices(what: str, one: str, values: Iterable[int], count: int) -> list[int]:
    items = check_list(what, values)
    if set(map(type, items)) == {int} and min(items) >= 0 and max(items) < count:
        return items
    return [check_count(one, value, 0, count - 1) for value in items]


def check_boundaries(boundaries: Iterable[int]) -> tuple[int, ...]:
    named = {check_count("a boundary", at) for at in check_list("boundaries", boundaries)}
    return tuple(sorted(named))


def check_lengths(lengths: Iterable[int]) -> list[int]:
    return [check_count("a prompt's length", n, 1) for n in check_list("prompt lengths", lengths)]


def check_flag(name: str, value: bool) -> bool:
    """Mere truth will not do: `store="false"` would cache what must not be cached."""
    if value is True or value is False:
        return value
    if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
        raise InvalidArgument(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def check_duration(duration: float | None, name: str = "duration") -> float | None:
    if duration is None:
        return None
    is_number = isinstance(duration, Real) and not isinstance(duration, bool)
    if not is_number or not 0 <= duration < _ENDLESS:
        raise InvalidArgument(f"{name} must be seconds, 0 or more, not {duration!r:.60}")
    return float(duration)


def check_scope(scope: ReuseScope | None) -> ReuseScope:
    if scope is None:
        return UNSCOPED
    if not isinstance(scope, ReuseScope):
        raise InvalidArgument(f"scope must be a ReuseScope, not {type(scope).__name__}")
    return scope if type(scope) is ReuseScope else ReuseScope(scope.lora, scope.salt)


def check_media(media: Iterable[Media], packed: bytes) -> tuple[Media, ...]:
    """The items in order. They must lie within the tokens and not overlap."""
    if media is None or (type(media) is tuple and not media):
        return ()
    items = check_list("Media(start, end, digest)", media)
    ordered = sorted(Media(m.start, m.end, m.digest) for m in items if isinstance(m, Media))
    if len(ordered) != len(items):
        raise InvalidArgument("media must be a list of Media(start, end, digest)")
    for before, after in pairwise(ordered):
        if after.start < before.end:
            raise InvalidArgument(f"two media ranges overlap at token {after.start}")
    num_tokens = len(packed) // TOKEN_BYTES
    if ordered and ordered[-1].end > num_tokens:
        raise InvalidArgument(f"a media range ends at {ordered[-1].end}, past {num_tokens} tokens")
    return tuple(ordered)


def check_request_id(request_id: str | int | UUID) -> str:
    name = str(request_id) if isinstance(request_id, (int, np.integer, UUID)) else request_id
    return check_name("request_id", name)
