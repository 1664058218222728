"""What a worker has announced in one attention group, and the longest hit that follows from it.

A stream can leave open whether a block is there. So a hit is judged at one of three degrees of
certainty, and is exact when the lowest and the highest agree.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Final, TypeAlias

from kvstate.router.wire.decoding import FULL_KINDS, BlockRemoved, BlockStored

DEVICE_MEDIUM: Final = "GPU"
HOST_MEDIUM: Final = "CPU"
_MEDIUM_ALIASES: Final = {"": DEVICE_MEDIUM, "CPU_PINNED": HOST_MEDIUM}
_WINDOW_KINDS: Final = frozenset(["sliding_window", "sliding_window_mla"])

Match: TypeAlias = tuple[int, int]  # where a prefix of the prompt ends, and an engine's hash for it
Span: TypeAlias = tuple[int, int]  # of tokens


class Certainty(Enum):
    SURELY = "surely"
    LIKELY = "likely"
    POSSIBLY = "possibly"


class MirroredTier:
    """Everything here is by the engine's hash. vLLM stores and removes each copy of a block."""

    def __init__(self, medium: str, reports_removals: bool) -> None:
        self.medium = medium
        self.reports_removals = reports_removals
        self.omits_keys = False  # some blocks came without their salt and media
        self.chunk_tokens = 0  # if it may list by block what it can only serve by chunk
        self.block_sizes: set[int] = set()  # with 0 if some came without tokens
        self.sizes: dict[int, int] = {}  # of every block that is possibly here
        self.copies: Counter[int] = Counter()
        self.doubtful_copies: Counter[int] = Counter()  # stores that may only have reported a hit
        self.unplaced: dict[int, str] = {}  # blocks of unknown prefixes, each with the reason
        self.last_tokens: dict[int, bytes] = {}  # of recurrent states, which may end inside a block

    @property
    def is_trusted(self) -> bool:
        return self.reports_removals and not self.omits_keys

    @property
    def leaves_doubt(self) -> bool:
        is_vague = self.chunk_tokens or 0 in self.block_sizes
        return bool(not self.is_trusted or is_vague or self.doubtful_copies or self.unplaced)

    def remove(self, handle: int) -> None:
        counts = self.copies if handle in self.copies else self.doubtful_copies
        if (left := counts.pop(handle, 1) - 1) > 0:
            counts[handle] = left
        elif handle not in self.doubtful_copies:
            del self.sizes[handle]
            self.unplaced.pop(handle, None)
            self.last_tokens.pop(handle, None)

    def matching(self, matches: Iterable[Match], certainty: Certainty) -> list[Match]:
        if certainty is Certainty.SURELY and not self.is_trusted:
            return []
        present = self.sizes if certainty is Certainty.POSSIBLY else self.copies
        found = [match for match in matches if match[1] in present]
        if certainty is Certainty.SURELY and self.chunk_tokens:
            ends = {end for end, _ in found}
            return [
                (end, handle) for end, handle in found if end + -end % self.chunk_tokens in ends
            ]
        return found


class Group:
    def __init__(self) -> None:
        self.kind: str | None = None
        self.window: int | None = None
        self.block_size = 0  # on the device
        self.is_current = False  # else it is known from before a clear, perhaps of another process
        self.tiers: dict[tuple[str, str | None], MirroredTier] = {}  # by medium and owner

    @property
    def is_full(self) -> bool:
        return self.kind in FULL_KINDS

    @property
    def is_recurrent(self) -> bool:
        return self.kind == "mamba"

    def tier(self, event: BlockStored | BlockRemoved) -> MirroredTier:
        medium = (event.medium or "").upper()
        key = (_MEDIUM_ALIASES.get(medium, medium), event.owner)
        if key not in self.tiers:
            # The engines' own tiers. Storage tiers and LMCache's "cpu" can drop blocks in silence.
            is_own = key[0] == DEVICE_MEDIUM or event.medium in ("CPU", "CPU_PINNED")
            self.tiers[key] = MirroredTier(key[0], is_own and event.owner is None)
        return self.tiers[key]

    def describe(self, event: BlockStored, tier: MirroredTier) -> None:
        """Take the group's shape from an event. Offload layers leave it out."""
        is_on_device = tier.medium == DEVICE_MEDIUM and event.block_size > 0
        if event.kind is not None or (is_on_device and not self.is_current):
            self.kind = event.kind
            self.window = event.window if event.kind in _WINDOW_KINDS else None
        if is_on_device and (event.block_size > self.block_size or not self.is_current):
            self.block_size, self.is_current = event.block_size, True
            tier.unplaced.clear()  # those were entries for part of a block

    def clear(self) -> None:
        self.tiers.clear()
        self.is_current = False

    def first_needed(self, length: int, certainty: Certainty, *, is_alone: bool) -> int:
        """The first token that the group must have for a hit of this length."""
        if self.is_recurrent:
            return length - 1
        if self.window is not None:
            return max(0, length - self.window + 1)
        if certainty is Certainty.POSSIBLY and not self._has_known_kind(is_alone):
            return length - 1 if self.kind is None else length
        return 0

    def leaves_doubt(self, *, is_alone: bool) -> bool:
        return not self._has_known_kind(is_alone) or any(
            tier.leaves_doubt for tier in self.tiers.values()
        )

    def spans(self, matches: Sequence[Match], certainty: Certainty) -> list[Span]:
        """The stretches of the prompt that the group has on any tier, in order."""
        found: list[Span] = []
        for tier in self.tiers.values():
            for end, handle in tier.matching(matches, certainty):
                size = 1 if self.is_recurrent else tier.sizes[handle]
                if not size:  # a chunk of one block or more, named by its last
                    one_block = (end - 1) % (self.block_size or 1) + 1
                    size = end if certainty is Certainty.POSSIBLY else one_block
                found.append((end - size, end))
        merged: list[Span] = []
        for start, end in sorted(found):
            if merged and start <= merged[-1][1]:
                start, end = merged[-1][0], max(end, merged.pop()[1])
            merged.append((start, end))
        return merged

    def _has_known_kind(self, is_alone: bool) -> bool:
        if self.kind is None:  # vLLM numbered its groups before it named their kinds
            return is_alone
        return self.is_full or self.is_recurrent or self.window is not None
