"""The events. An event is not a report of a change: applying it is the change.

An event names its outcome, so replay needs no policy, clock or random source. One event covers a
run of blocks of one group and tier, listed parents first; removals take effect from the end of the
list. `start` is the index of the first block within its sequence, which is also its depth in the
tree. Receivers must not modify an event's arrays.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from .quotas import Quota
from .terms import Blocks, Layout, Media, RetentionStep, ReuseScope, Tier, block_list

Reason: TypeAlias = Literal[
    "start",  # the cache was made
    "request",  # an engine's request was admitted, or set a priority
    "dummy",  # a warm-up sequence
    "pin",  # a pin was placed
    "hold",  # a transfer holds a sequence's blocks
    "fork",  # a beam or parallel sample
    "grow",  # a sequence got more tokens
    "schedule",  # the engine said that the next step will write KV
    "retract",  # that step will not run after all
    "commit",  # the engine said that KV is written
    "partial",  # reuse of part of a block
    "pressure",  # blocks were needed and too few were blank
    "window",  # blocks fell behind a sliding window
    "truncate",  # drafts were rejected
    "prune",  # a beam was dropped
    "release",  # a holder ended in the ordinary way
    "expire",  # a priority or a pin ran out
    "drop",  # a subtree, an adapter or a salt was dropped
    "checkpoint",  # a hit is likely to end here, so its state or window is kept
    "resize",  # the arena got another size
    "quota",  # a tenant's quota was set
    "clear",
    "close",
    "save",  # KV was written to a store
    "load",  # a store was asked for a prompt's KV
]
StoreFault: TypeAlias = Literal[
    "damaged",  # an object failed its check, and was deleted
    "deadline",  # the store was too slow
    "error",  # it could not be reached, or refused
    "full",
    "paused",  # it was not asked, since it had just failed several times
    "queue_full",  # too many bytes were waiting in host memory
    "no_room",  # the pool had no room for what was read, or had lost what came before it
]
# What a store forgot: some blocks, a scope, all of the scope's adapter or salt, or everything.
Extent: TypeAlias = Literal["blocks", "scope", "lora", "salt", "all"]


class Event(Struct, frozen=True, gc=False):
    """What every event says: its place in the stream, who caused it, why and where."""

    number: int  # from 0, without holes
    time: float  # seconds on the manager's clock
    request: str | None
    sequence: int | None  # a request's beams are separate sequences
    reason: Reason
    group: int  # 0 on events that concern every group
    tier: Tier

    @property
    def kind(self) -> str:
        return type(self).__name__


class Created(Event, frozen=True):
    """The cache exists, and every block is blank."""

    layout: Layout


class Admitted(Event, frozen=True):
    """A sequence begins, holding nothing. `reason` says whether it is a request, pin or dummy."""

    scope: ReuseScope
    tokens: bytes  # the whole prompt; empty for a dummy
    media: tuple[Media, ...]
    num_reused_tokens: int
    storing: bool
    counted: bool = True  # whether it belongs in the hit rate
    retention: tuple[RetentionStep, ...] = ()
    duration: float | None = None  # of a pin
    max_reuse: int | None = None
    num_loaded_tokens: int = 0  # their KV will be copied in, so windows begin after them
    num_matched_tokens: int = 0  # with a recurrent group: the hit if every state were cached
    boundaries: tuple[int, ...] = ()  # those that the caller named, in rising order


class Forked(Event, frozen=True):
    """A sequence begins, holding all that `parent` holds."""

    parent: int


class Reused(Event, frozen=True):
    """The sequence holds cached blocks. A partly matching last one is then copied or freed."""

    start: int
    blocks: Blocks


class Allocated(Event, frozen=True):
    """Blank blocks join the end of the sequence's table."""

    start: int
    blocks: Blocks


class Copied(Event, frozen=True):
    """The sequence swaps its last block, which it may not write to, for a copy in a blank one."""

    start: int
    source: int  # in `tier`
    target: int  # always on the device
    num_tokens: int  # 0 for a recurrent state, which is copied whole


class Stored(Event, frozen=True):
    """The sequence's own blocks enter the tree. Only the last may be partly filled."""

    start: int
    blocks: Blocks
    parent: int | None  # the cached block before them; None at the root, and after `Bridged`
    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]  # items that start in the first block; none start in the others
    priority: int
    duration: float | None
    replaced: Blocks  # host copies of the same positions, now blank: one for each block, or none
    written: bool = True  # False: a step that is scheduled will write them


class Deduplicated(Event, frozen=True):
    """Every holder of `blocks` holds the equal `cached` ones instead; `blocks` turn blank."""

    start: int
    blocks: Blocks
    cached: Blocks
    tokens: bytes
    media: tuple[Media, ...]


class Released(Event, frozen=True):
    """The sequence lets go of the head or the tail of its table, or of all of it."""

    start: int
    blocks: Blocks
    freed: Blocks  # those that turn blank: not in the tree, and held by nobody else


class Finished(Event, frozen=True):
    """A sequence that holds nothing ends."""


class Detached(Event, frozen=True):
    """The sequence goes on, but will store nothing more."""


class LeafFreed(Event, frozen=True):
    """The sequence's last cached block leaves the tree and stays with it, to be written to."""

    blocks: Blocks


class Evicted(Event, frozen=True):
    """Idle blocks leave the tree and turn blank."""

    blocks: Blocks


class SubtreeReleased(Event, frozen=True):
    """A subtree's blocks in one tier leave the tree. Held ones stay with their holders."""

    blocks: Blocks
    freed: Blocks  # the idle ones, which turn blank


class Moved(Event, frozen=True):
    """Cached blocks are copied to the blank `targets` in `tier`, and turn blank themselves."""

    start: int
    blocks: Blocks
    targets: Blocks
    scope: ReuseScope  # with tokens and media: routers must be told them again for the new tier
    tokens: bytes
    media: tuple[Media, ...]


class Reprioritized(Event, frozen=True):
    """Cached blocks get a priority, which lasts `duration` seconds from each release."""

    blocks: Blocks
    priority: int
    duration: float | None


class Reserved(Event, frozen=True):
    """Blocks are set aside for the sequence and its forks, in place of any before. All by group."""

    firm: tuple[int, ...]  # how many blocks at the head of the table it keeps to the end
    claims: tuple[int, ...]  # the most that it holds beyond those
    decode_claims: tuple[int, ...]  # what is enough once the prompt is committed; then empty


class Advanced(Event, frozen=True):
    """The path moves on over the equal `cached` blocks, and tables keep `blocks` as duplicates."""

    start: int
    blocks: Blocks
    cached: Blocks
    tokens: bytes
    media: tuple[Media, ...]


class Promoted(Event, frozen=True):
    """Duplicates take the places of their `cached` twins, which no table lists any more."""

    blocks: Blocks
    cached: Blocks


class Bridged(Event, frozen=True):
    """The path moves from the root over positions behind a window. The next event continues it."""

    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]


class Written(Event, frozen=True):
    """Blocks that were stored for a scheduled step now have their KV."""

    blocks: Blocks


class Rematched(Event, frozen=True):
    """A running sequence skips ahead to the end of these tokens, which others have cached."""

    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]
    num_skipped_tokens: int


class Granted(Event, frozen=True):
    """The group gets chunks of the arena. Their blocks are blank, and their bits arbitrary."""

    chunks: Blocks


class Surrendered(Event, frozen=True):
    """The group gives up chunks whose blocks are all blank."""

    chunks: Blocks


class Relocated(Event, frozen=True):
    """Blocks are copied to blank `targets` of the same tier, which take their place everywhere."""

    blocks: Blocks  # in any order
    targets: Blocks


class Resized(Event, frozen=True):
    """The arena has this many chunks on the device."""

    num_chunks: int


class Checkpointed(Event, frozen=True):
    """The sequence's recurrent state enters the tree, idle, as the state after these tokens."""

    source: int
    target: int  # a copy; or the source itself, which then leaves the sequence's table
    scope: ReuseScope
    tokens: bytes  # from the first on
    media: tuple[Media, ...]
    priority: int
    duration: float | None


class StoreEvent(Event, frozen=True):
    """News from a store, which is outside the tree. It concerns `tokens` from `first_token` on."""

    scope: ReuseScope
    tokens: bytes  # from the root
    media: tuple[Media, ...]
    first_token: int
    remote: bool  # whether other machines can read the store


class Saved(StoreEvent, frozen=True):
    """A store has the group's blocks for these tokens."""


class Loaded(StoreEvent, frozen=True):
    """The KV of these tokens came from a store, and is cached in every group."""


class StoreFailed(StoreEvent, frozen=True):
    """These tokens were not saved or loaded, as `reason` says, or a drop is not done yet."""

    cause: StoreFault


class Forgotten(StoreEvent, frozen=True):
    """A store has lost the group's blocks for these tokens, or whole scopes were dropped."""

    extent: Extent


class QuotaSet(Event, frozen=True):
    """A tenant has this quota, in place of any before."""

    quota: Quota


EVENT_TYPES: tuple[type[Event], ...] = (
    Created,
    Admitted,
    Forked,
    Reused,
    Allocated,
    Copied,
    Stored,
    Deduplicated,
    Released,
    Finished,
    Detached,
    LeafFreed,
    Evicted,
    SubtreeReleased,
    Moved,
    Reprioritized,
    Reserved,
    Advanced,
    Promoted,
    Bridged,
    Written,
    Rematched,
    Granted,
    Surrendered,
    Relocated,
    Resized,
    Checkpointed,
    Saved,
    Loaded,
    StoreFailed,
    Forgotten,
    QuotaSet,
)


def blocks_taken(event: Event) -> Blocks:
    """The blocks that were blank before the event and are not after it."""
    match event:
        case Allocated():
            return event.blocks
        case Copied():
            return block_list([event.target])
        case Moved() | Relocated():
            return event.targets
        case Checkpointed() if event.target != event.source:
            return block_list([event.target])
    return block_list()


def blocks_freed(event: Event) -> Blocks:
    """The blocks that the event turns blank."""
    match event:
        case Released() | SubtreeReleased():
            return event.freed
        case Evicted() | Deduplicated() | Moved() | Relocated():
            return event.blocks
        case Stored():
            return event.replaced
        case Promoted():
            return event.cached
    return block_list()
