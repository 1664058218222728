"""The values that events are made of.

Each group has a space of block ids, or all share one. Its device blocks are `0 .. num_blocks - 1`
and its host blocks follow them, so an id alone tells the tier. In an arena, each group's ids span
the same memory, and it uses those in the chunks that it owns.

Lists of blocks are `array("i")` and tokens are packed as little-endian int32, so that a run of
either is copied or compared in one C call.
"""

from array import array
from collections.abc import Iterable
from enum import IntEnum
from operator import index
from typing import TYPE_CHECKING, Final, TypeAlias

from msgspec import Struct
from msgspec.structs import force_setattr

if TYPE_CHECKING:
    Blocks: TypeAlias = array[int]
else:
    Blocks = array  # not subscriptable before Python 3.12

NO_BLOCK: Final = -1  # what a block table has behind a sliding window
TOKEN_BYTES: Final = 4
DEFAULT_PRIORITY: Final = 35
MAX_PRIORITY: Final = 100
MAX_NAME_LENGTH: Final = 1024
MAX_COUNT: Final = (1 << 31) - 1


class KVStateError(Exception):
    """This is the base of every error that kvstate raises."""


class InvalidArgument(KVStateError, ValueError):
    """A call was given a value that it cannot use. Nothing changed."""


class ConfigError(InvalidArgument):
    """The configuration is not valid, or does not fit the pool."""


class Tier(IntEnum):
    """Where a block's memory is."""

    DEVICE = 0
    HOST = 1


def block_list(ids: Iterable[int] = ()) -> Blocks:
    return array("i", ids)


def unpack_tokens(packed: bytes) -> list[int]:
    """Turn an event's packed tokens into a list."""
    return array("i", packed).tolist()


def check_count(name: str, value: int, least: int = 0, most: int = MAX_COUNT) -> int:
    """The value as a plain integer within `[least, most]`."""
    try:
        count = index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool) or not least <= count <= most:
        raise InvalidArgument(
            f"{name} must be an integer from {least} to {most}, not {value!r:.60}"
        )
    return count


def check_name(what: str, name: object, *, is_secret: bool = False) -> str:
    """The name as a plain string, unless a log or a router could not carry it unchanged."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        shown = f"{name!r:.60}"
        if is_secret:
            shown = f"{len(name):,}" if isinstance(name, str) else type(name).__name__
        raise InvalidArgument(
            f"{what} must be a string of 1 to {MAX_NAME_LENGTH} characters, not {shown}"
        )
    try:
        name.encode()
    except UnicodeEncodeError as error:
        shown = f"see character {error.start}" if is_secret else f"{name!a:.60}"
        raise InvalidArgument(f"{what} is not valid Unicode: {shown}") from None
    return str.__str__(name)  # encoders refuse subclasses, such as numpy's


class ReuseScope(Struct, frozen=True, gc=False):
    """Requests share KV only when both their LoRA adapter and their salt are equal.

    Each is a string of 1 to 1,024 characters, or `None`.
    """

    lora: str | None = None
    salt: str | None = None

    def __post_init__(self) -> None:
        if self.lora is not None:
            force_setattr(self, "lora", check_name("lora", self.lora))
        if self.salt is not None:
            force_setattr(self, "salt", check_name("salt", self.salt, is_secret=True))


class Media(Struct, frozen=True, order=True, gc=False):
    """The placeholder tokens `[start, end)` stand for the content that has this digest."""

    start: int
    end: int
    digest: bytes

    def __post_init__(self) -> None:
        for name in ("start", "end"):  # engines find these with numpy or torch
            force_setattr(self, name, check_count(f"a media range's {name}", getattr(self, name)))
        if self.start >= self.end:
            raise InvalidArgument(
                f"a media range needs start < end, not [{self.start}, {self.end})"
            )
        if not isinstance(self.digest, bytes) or not 0 < len(self.digest) <= MAX_NAME_LENGTH:
            raise InvalidArgument(f"a media digest must be 1 to {MAX_NAME_LENGTH} bytes")
        force_setattr(self, "digest", bytes(memoryview(self.digest)))  # never a subclass


def media_by_block(media: Iterable[Media], tokens_per_block: int) -> dict[int, tuple[Media, ...]]:
    """The items that start in each block. Later blocks inherit them through their ancestors."""
    starts: dict[int, tuple[Media, ...]] = {}
    for item in media:
        depth = item.start // tokens_per_block
        starts[depth] = (*starts.get(depth, ()), item)
    return starts


class RetentionStep(Struct, frozen=True, gc=False):
    """From block `start` on, a request asks for this priority (None: for none) and duration."""

    start: int
    priority: int | None
    duration: float | None


class StatePart(Struct, frozen=True, gc=False):
    """One tensor of a recurrent state, at this offset in bytes."""

    shape: tuple[int, ...]
    dtype: str  # as torch names it
    offset: int


class ArenaLayout(Struct, frozen=True, gc=False):
    """Memory that all groups share, in equal chunks. The host's are numbered after the device's."""

    chunk_bytes: int
    num_chunks: int  # on the device, at the start
    max_chunks: int
    host_chunks: int
    moves_running: bool  # whether running sequences' cached blocks may move to empty a chunk


class GroupLayout(Struct, frozen=True, gc=False):
    """One group of layers. With a window, a token sees itself and `window - 1` before it."""

    num_blocks: int
    host_blocks: int = 0
    window: int | None = None
    block_bytes: int = 0  # if it is known
    per_chunk: int = 0  # in an arena, block b lies in chunk `b // per_chunk`
    state: tuple[StatePart, ...] = ()  # of a recurrent group, each of whose blocks is one state

    @property
    def num_ids(self) -> int:
        """The number of its blocks, on the device and the host together."""
        return self.num_blocks + self.host_blocks

    def tier_of(self, block: int) -> Tier:
        """Return the tier that this block id belongs to."""
        return Tier.DEVICE if block < self.num_blocks else Tier.HOST

    def first_needed_block(self, num_committed: int, tokens_per_block: int) -> int:
        """The index of the first block that a sequence still holds after this many tokens.

        The window is counted from the last block boundary, which is where a hit is judged. So what
        a sequence holds can always be reused, and includes the parent of its next block.
        """
        if self.window is None:
            return 0
        boundary = num_committed - num_committed % tokens_per_block
        return max(0, boundary - self.window + 1) // tokens_per_block


class Layout(Struct, frozen=True, gc=False):
    """The part of a cache's configuration that is needed to understand its events."""

    tokens_per_block: int
    groups: tuple[GroupLayout, ...]
    partial_reuse: bool
    shared_blocks: bool = False  # the groups draw from one space of ids
    reserved_blocks: int = 0  # the ids below it are never handed out
    whole_media: bool = False  # no hit ends inside a media item
    kv_lookahead: int = 0  # events then carry keys, which are the tokens shifted by so many
    arena: ArenaLayout | None = None
    sparse_windows: bool = False  # window blocks at which no hit is likely to end go first

    @property
    def recurrent(self) -> int | None:
        """The index of the recurrent group, which is the last group; `None` if there is none."""
        return len(self.groups) - 1 if self.groups[-1].state else None

    @property
    def spaces(self) -> list[range]:
        """For each space of block ids, the indices of the groups that draw from it."""
        count = len(self.groups)
        return [range(count)] if self.shared_blocks else [range(g, g + 1) for g in range(count)]

    @property
    def num_device_blocks(self) -> int:
        """The device blocks that can be handed out, over all spaces of ids."""
        return sum(self.groups[s[0]].num_blocks - self.reserved_blocks for s in self.spaces)
