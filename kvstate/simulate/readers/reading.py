"""What the readers share: the user's options, times, and prompts that are given as ids."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta

from kvstate.files import Record
from kvstate.simulate.request import Request, key_of

MAX_INPUT_TOKENS = 1 << 26
MAX_HASH_IDS = 1 << 21
CONVERSATIONS = 64
_LATEST = 1e12  # seconds
_FIRST_DATE = 1e9  # seconds since 1970; a smaller number counts from the trace's own start

TimeUnit = Literal["s", "ms"]
Turns = Literal["whole", "new"]
Length = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Span = Annotated[float, Meta(ge=0, le=_LATEST)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """Where an option is None, the format decides."""

    timed: bool = False
    tokens_per_id: int | None = None
    time_unit: TimeUnit | None = None
    turns: Turns | None = None
    tokenizer: str | None = None
    conversations: int = CONVERSATIONS  # at once, where a trace does not say when each begins
    seconds_per_token: float = 0.02  # of a reply that a next turn waits for
    warn: Callable[[str], None] = lambda message: None

    def seconds(self, record: Record, value: object, unit: TimeUnit | None) -> float:
        """A timestamp, in the format's `unit`. Untimed, it only dates events, so any will do."""
        number = None
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(value)
        if isinstance(value, str):
            with suppress(ValueError):
                date = datetime.fromisoformat(value)
                return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        elif isinstance(value, int | float) and 0 <= value < _LATEST * 1e9:
            number, unit = float(value), self.time_unit or unit
            if unit == "ms":
                number /= 1000
            while unit is None and number >= 100 * _FIRST_DATE:  # a date tells its own unit
                number /= 1000
        if not self.timed:
            return number or 0.0
        if value is None:
            raise record.error("Object missing required field `timestamp`, which --timed needs")
        if number is None or number > _LATEST:
            raise record.error(f"the timestamp {value!r:.40} is neither a time nor an ISO date")
        if unit is None and number < _FIRST_DATE:
            raise record.error(
                f"the timestamp {value} may be seconds or milliseconds; give --time-unit s or ms"
            )
        return number


def of_ids(record: Record, length: int, ids: Sequence[int | str], tokens_per_id: int) -> Request:
    """A prompt, without its time and output."""
    whole, rest = divmod(length, tokens_per_id)
    if len(ids) not in (whole, whole + bool(rest)):
        raise record.error(
            f"an input_length of {length} needs {whole}{f' or {whole + 1}' * bool(rest)}"
            f" hash_ids of {tokens_per_id} tokens each, but there are {len(ids)}; "
            "if an id stands for another number of tokens, give --tokens-per-id"
        )
    check_size(record, length, len(ids))
    keys = list(map(key_of, ids))
    if len(ids) * tokens_per_id < length:
        keys.append(own_key(record))
    # Ids show sharing only in whole steps, so a next turn can resume no later than the last.
    boundary = (length - 1) // tokens_per_id * tokens_per_id
    lengths = [tokens_per_id] * whole + [rest] * bool(rest)
    return Request(0, 0.0, keys, lengths, 0, (boundary,) * bool(boundary))


def own_key(record: Record, *which: object) -> int:
    """For tokens of which nothing is known, so that no other record shares them."""
    return key_of((record.source, record.number, which), private=True)


def check_size(record: Record, num_tokens: int, num_ids: int = 0) -> None:
    if num_tokens > MAX_INPUT_TOKENS or num_ids > MAX_HASH_IDS:
        raise record.error(
            f"a request of {num_tokens:,} tokens in {num_ids:,} hash_ids is over the limit "
            f"of {MAX_INPUT_TOKENS:,} tokens in {MAX_HASH_IDS:,}"
        )
