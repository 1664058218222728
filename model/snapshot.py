"""A cache's whole state in one canonical form, so that equal states compare equal.

The order of eviction is the policy's business and is not part of it. A snapshot taken between two
commands is also a checkpoint: the reference model and the live state can both resume from it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from .events import Reason
from .quotas import Quota
from .terms import Blocks, Layout, Media, RetentionStep, ReuseScope, Tier, block_list


class RunView(Struct, frozen=True):
    """One run in a snapshot: a stretch of the tree with no branch, one tier and one priority.

    It is as long as it can be, so equal trees have equal runs. `start` is its depth in blocks.
    """

    group: int
    scope: ReuseScope
    parent: int | None  # an earlier index in `Snapshot.runs`; None at the root
    start: int
    tokens: bytes
    media: tuple[Media, ...]  # items that start in the first block; none start in the others
    blocks: Blocks  # empty where the positions have outlived their blocks
    tier: Tier | None
    priority: int
    duration: float | None
    written: bool = True


class SequenceView(Struct, frozen=True):
    """One holder in a snapshot."""

    id: int
    request: str | None
    kind: Reason  # the reason of the event that began it
    scope: ReuseScope
    storing: bool
    tables: tuple[Blocks, ...]  # one for each group; NO_BLOCK behind a window
    counted: bool = True
    retention: tuple[RetentionStep, ...] = ()
    expires_at: float | None = None
    reservation: int | None = None


class ReservationView(Struct, frozen=True):
    """The latest `Reserved` event of a request that still runs."""

    id: int  # that of the sequence that was admitted with it
    firm: tuple[int, ...]
    claims: tuple[int, ...]
    decode_claims: tuple[int, ...]


class DuplicateView(Struct, frozen=True):
    """A private block that stands in a table for an equal cached one."""

    group: int
    block: int
    twin: int


class ChunksView(Struct, frozen=True):
    """An arena's present size, and who has which part of it."""

    num_chunks: int
    owned: tuple[Blocks, ...]  # by group: its chunks of both tiers, ascending


class Snapshot(Struct, frozen=True):
    """The tree and its holders after one event, without the KV. Snapshots compare by value."""

    last_event: int
    layout: Layout
    runs: tuple[RunView, ...]  # parents before children
    sequences: tuple[SequenceView, ...]  # by id
    reservations: tuple[ReservationView, ...] = ()  # by id
    duplicates: tuple[DuplicateView, ...] = ()  # by group and block
    chunks: ChunksView | None = None
    quotas: tuple[Quota, ...] = ()  # by salt


class Piece(NamedTuple):
    """Part of a run, as an implementation happens to keep it."""

    tokens: bytes | bytearray
    media: tuple[Media, ...]
    blocks: Sequence[int]
    tier: Tier | None
    priority: int
    duration: float | None
    written: bool = True


Node = TypeVar("Node")


def add_canonical_runs(
    runs: list[RunView],
    group: int,
    block_bytes: int,
    roots: Iterable[tuple[ReuseScope, Node]],
    children_of: Callable[[Node], Sequence[Node]],
    piece_of: Callable[[Node], Piece],
) -> None:
    """Append one group's tree to `runs`, with its pieces joined and its siblings sorted."""

    def descending(nodes: Sequence[Node]) -> list[tuple[Piece, Node]]:
        pieces = [(piece_of(node), node) for node in nodes]
        pieces.sort(key=lambda pair: (pair[0].tokens[:block_bytes], pair[0].media), reverse=True)
        return pieces

    for scope, root in sorted(roots, key=lambda pair: (pair[0].lora or "", pair[0].salt or "")):
        stack: list[tuple[int | None, int, Piece, Node]]
        stack = [(None, 0, *pair) for pair in descending(children_of(root))]
        while stack:
            parent, start, first, node = stack.pop()
            chunks, blocks = [first.tokens], block_list(first.blocks)
            below = descending(children_of(node))
            while len(below) == 1 and _continues(first, below[0][0]):
                piece, node = below[0]
                chunks.append(piece.tokens)
                blocks.extend(piece.blocks)
                below = descending(children_of(node))
            tokens = b"".join(chunks)
            stack += [(len(runs), start + len(tokens) // block_bytes, *pair) for pair in below]
            runs.append(
                RunView(group, scope, parent, start, tokens, first.media, blocks, *first[3:])
            )


def _continues(first: Piece, piece: Piece) -> bool:
    return not piece.media and piece[3:] == first[3:]
