"""A tenant's quota, and what its tokens come to in blocks. A tenant is a salt."""

from collections.abc import Iterable
from fractions import Fraction

from msgspec import Struct

from .terms import Layout


class Quota(Struct, frozen=True, gc=False):
    """A tenant's floor and limit, as `set_quota` was given them."""

    salt: str | None  # None: the requests that have none
    floor_tokens: int = 0
    max_held_tokens: int | None = None
    lapse_after: float | None = None  # seconds of idleness that end a block's protection
    label: str | None = None  # unlike the salt, it is no secret

    @property
    def is_void(self) -> bool:
        return not self.floor_tokens and self.max_held_tokens is None and self.label is None


def by_salt(quotas: Iterable[Quota]) -> tuple[Quota, ...]:
    return tuple(sorted(quotas, key=lambda quota: quota.salt or ""))


def competitors(layout: Layout) -> list[range]:
    """The groups that take device memory from one another."""
    return [range(len(layout.groups))] if layout.arena else layout.spaces


def room_for_floors(layout: Layout, num_chunks: int) -> int:
    """The tokens that the device holds, if full attention has all the memory that it can win."""
    return int(_room(layout, _keeping_all(layout), num_chunks)) * layout.tokens_per_block


def floor_blocks(layout: Layout, floor_tokens: int) -> list[int]:
    """How many of a tenant's device blocks each group protects.

    Windows and states are not kept for every token. They get the share of their memory that the
    floor is of the whole cache, and at least what one hit needs.
    """
    size, keeping_all = layout.tokens_per_block, _keeping_all(layout)
    floors = [-(-floor_tokens // size)] * len(layout.groups)
    share = floors[0] / _room(layout, keeping_all, 1)
    for pool in competitors(layout):
        others = [index for index in pool if index not in keeping_all]
        for index in others:
            window = layout.groups[index].window
            least = 1 if window is None else -(-(window - 1) // size) + 1
            floors[index] = min(floors[index], max(least, int(share * _room(layout, others, 1))))
    return floors


def _keeping_all(layout: Layout) -> list[int]:
    attention = [index for index, group in enumerate(layout.groups) if not group.state]
    return [index for index in attention if layout.groups[index].window is None] or attention


def _room(layout: Layout, indices: list[int], num_chunks: int) -> Fraction:
    """How many blocks each of these groups can have, if they have as many and the others none."""
    if layout.arena:
        chunks = sum(Fraction(1, layout.groups[index].per_chunk) for index in indices)
        return Fraction(num_chunks, chunks)
    sharing = len(indices) if layout.shared_blocks else 1
    fewest = min(layout.groups[index].num_blocks for index in indices)
    return Fraction(fewest - layout.reserved_blocks, sharing)
