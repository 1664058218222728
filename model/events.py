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
    "dummy",  # a warm-up sequence began
    "pin",  # a pin was placed
    "hold",  # a transfer holds a sequence's blocks
    "fork",  # a beam or a parallel sample began
    "grow",  # a sequence got more tokens
    "schedule",  # the engine said that the next step will write KV
    "retract",  # a scheduled step will not run after all
    "commit",  # the engine said that KV is written
    "partial",  # a request reused part of a block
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
    "clear",  # the whole cache was dropped
    "close",  # the manager was closed
    "save",  # KV was written to a store
    "load",  # a store was asked for a prompt's KV
]
StoreFault: TypeAlias = Literal[
    "damaged",  # an object failed its check, and was deleted
    "deadline",  # the store was too slow
    "error",  # it could not be reached, or refused
    "full",  # it had no room
    "paused",  # it was not asked, since it had just failed several times
    "queue_full",  # too many bytes were waiting in host memory
    "no_room",  # the pool had no room for what was read, or had lost what came before it
]
# What a store forgot: some blocks, a scope, all of the scope's adapter or salt, or everything.
Extent: TypeAlias = Literal["blocks", "scope", "lora", "salt", "all"]


class Event(Struct, frozen=True, gc=False):
    """What every event says: its place in the stream, who caused it, why and where."""

    number: int  # the event's place in the stream, counted from 0 without holes
    time: float  # the seconds on the manager's clock
    request: str | None  # the name of the request or pin that caused it
    sequence: int | None  # the id of the sequence that caused it; each beam has its own
    reason: Reason  # why it happened
    group: int  # the index of the blocks' group, or 0 if it concerns every group
    tier: Tier  # `Tier.DEVICE` or `Tier.HOST`

    @property
    def kind(self) -> str:
        return type(self).__name__


class Created(Event, frozen=True):
    """The cache exists, and every block is blank."""

    layout: Layout  # the cache's sizes, and the rules that its events depend on


class Admitted(Event, frozen=True):
    """A sequence begins, holding nothing. `reason` says whether it is a request, pin or dummy."""

    scope: ReuseScope
    tokens: bytes  # the whole prompt, which is empty for a dummy
    media: tuple[Media, ...]
    num_reused_tokens: int  # the length of the hit
    storing: bool  # whether its blocks may enter the tree
    counted: bool = True  # whether it belongs in the hit rate
    retention: tuple[RetentionStep, ...] = ()  # the priorities that it asks for, by block
    duration: float | None = None  # how many seconds a pin lasts
    max_reuse: int | None = None  # the cap that the caller put on the hit
    num_loaded_tokens: int = 0  # the KV of the first so many tokens will be copied in
    num_matched_tokens: int = 0  # what the hit would be if every recurrent state were cached
    boundaries: tuple[int, ...] = ()  # the `boundaries` that `admit` was given, in rising order
    expected_after: int | None = None  # if it was announced: the last event before `expect`
    rank: int = 0  # the `rank` that `expect` was given


class Forked(Event, frozen=True):
    """A sequence begins, holding all that `parent` holds."""

    parent: int  # the id of the sequence that it continues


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
    source: int  # the block that it had, which is in `tier`
    target: int  # the copy, which is always on the device
    num_tokens: int  # how many tokens are copied, or 0 for a whole recurrent state


class Stored(Event, frozen=True):
    """The sequence's own blocks enter the tree. Only the last may be partly filled."""

    start: int
    blocks: Blocks
    parent: int | None  # the cached block before them; `None` at the root and after `Bridged`
    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]  # the items that start in the first block; none start in the others
    priority: int
    duration: float | None
    replaced: Blocks  # host copies of these positions that turn blank: one for each block, or none
    written: bool = True  # false if their step is only scheduled, so that the KV is yet to come


class Deduplicated(Event, frozen=True):
    """Every holder of `blocks` holds the equal `cached` ones instead; `blocks` turn blank."""

    start: int
    blocks: Blocks
    cached: Blocks  # for each of `blocks`, the cached block that has the same KV
    tokens: bytes
    media: tuple[Media, ...]


class Released(Event, frozen=True):
    """The sequence lets go of the head or the tail of its table, or of all of it."""

    start: int
    blocks: Blocks
    freed: Blocks  # those that turn blank, being outside the tree and held by nobody else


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
    """A subtree's blocks in one tier leave the tree. Held ones stay with their holders.

    With the reason `retract`, their KV was never written.
    """

    blocks: Blocks
    freed: Blocks  # the idle ones, which turn blank


class Moved(Event, frozen=True):
    """Cached blocks are copied to the blank `targets` in `tier`, and turn blank themselves."""

    start: int
    blocks: Blocks
    targets: Blocks  # for each of `blocks`, its new block
    scope: ReuseScope  # routers must be told the scope, tokens and media again for the new tier
    tokens: bytes
    media: tuple[Media, ...]


class Reprioritized(Event, frozen=True):
    """Cached blocks get a priority, which lasts `duration` seconds from each release."""

    blocks: Blocks
    priority: int
    duration: float | None


class Reserved(Event, frozen=True):
    """Blocks are set aside for the sequence and its forks, in place of any before.

    Each field has one count for each group.
    """

    firm: tuple[int, ...]  # how many blocks at the head of the table it keeps to the end
    claims: tuple[int, ...]  # the most blocks that it holds beyond those
    decode_claims: tuple[int, ...]  # what is enough once the prompt is committed; then empty


class Advanced(Event, frozen=True):
    """A stable table keeps `blocks`, although equal ones are cached, and so holds both."""

    start: int
    blocks: Blocks
    cached: Blocks  # for each of `blocks`, the cached block that has the same KV
    tokens: bytes
    media: tuple[Media, ...]


class Promoted(Event, frozen=True):
    """Duplicates take the places of their `cached` twins, which no table lists any more."""

    blocks: Blocks
    cached: Blocks  # for each of `blocks`, the cached block that it replaces, which turns blank


class Bridged(Event, frozen=True):
    """The sequence has no blocks for these tokens, which lie behind its window.

    The next event goes on below them in the tree.
    """

    scope: ReuseScope
    tokens: bytes  # the tokens that it passes over, from the first on
    media: tuple[Media, ...]


class Written(Event, frozen=True):
    """Blocks that were stored for a scheduled step now have their KV."""

    blocks: Blocks


class Rematched(Event, frozen=True):
    """A running sequence skips ahead to the end of these tokens, which others have cached."""

    scope: ReuseScope
    tokens: bytes  # the prompt up to where the sequence now stands
    media: tuple[Media, ...]
    num_skipped_tokens: int  # how many tokens it gains


class Granted(Event, frozen=True):
    """The group gets chunks of the arena. Their blocks are blank, and their bits arbitrary."""

    chunks: Blocks  # the numbers of the chunks


class Surrendered(Event, frozen=True):
    """The group gives up chunks whose blocks are all blank."""

    chunks: Blocks  # the numbers of the chunks


class Relocated(Event, frozen=True):
    """Blocks move to blank `targets` of the same tier, so that a chunk becomes empty.

    The targets take their places in the tree and in every table.
    """

    blocks: Blocks  # the ids of the blocks, in any order
    targets: Blocks  # for each of `blocks`, its new block


class Resized(Event, frozen=True):
    """The device's arena has a new size."""

    num_chunks: int  # how many chunks it now has


class Checkpointed(Event, frozen=True):
    """The sequence's recurrent state enters the tree, idle, as the state after these tokens."""

    source: int  # the sequence's state
    target: int  # a copy, or else the source itself, which then leaves the sequence's table
    scope: ReuseScope
    tokens: bytes  # the tokens that led to this state, from the first on
    media: tuple[Media, ...]
    priority: int
    duration: float | None


class StoreEvent(Event, frozen=True):
    """News from a store, which is outside the tree. It concerns `tokens` from `first_token` on."""

    scope: ReuseScope
    tokens: bytes  # the prefix's tokens, from the first on
    media: tuple[Media, ...]
    first_token: int  # the event concerns only the tokens from this index on
    remote: bool  # whether other machines can read the store


class Saved(StoreEvent, frozen=True):
    """A store has the group's blocks for these tokens."""


class Loaded(StoreEvent, frozen=True):
    """The KV of these tokens came from a store, and is cached in every group."""


class StoreFailed(StoreEvent, frozen=True):
    """These tokens were not saved or loaded, as `reason` says, or a drop is not done yet."""

    cause: StoreFault  # what went wrong


class Forgotten(StoreEvent, frozen=True):
    """A store has lost the group's blocks for these tokens, or whole scopes were dropped."""

    extent: Extent  # what is gone: `blocks`, one `scope`, all of its `lora` or `salt`, or `all`


class QuotaSet(Event, frozen=True):
    """A tenant has this quota, in place of any before."""

    quota: Quota  # the tenant's salt, floor, limit, time to lapse and label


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
