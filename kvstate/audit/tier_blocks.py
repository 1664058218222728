"""The blocks that a stream has announced on one tier of one group.

A proof needs a lower bound on what the engine claims to hold. So blocks are kept apart once a gap
may have hidden their removal, and are doubted when a legal engine might not have them in a slot of
their own.
"""

from collections import deque

from kvstate.audit.results import TierUse


class TierBlocks:
    def __init__(self) -> None:
        self.copies: dict[int, int] = {}  # by hash; announced since the last gap
        self.stale: dict[int, int] = {}  # announced before it
        self.doubted: set[int] = set()  # some of `copies`
        self.peak = self.stored = self.removed = self.cleared = 0
        self.repeated_stores = self.unknown_removals = 0
        self._marks = deque([(0, 0)], maxlen=3)  # (stored, live), each time `stored` has doubled

    @property
    def num_live(self) -> int:
        return len(self.copies) + len(self.stale)

    @property
    def num_certain(self) -> int:
        return len(self.copies) - len(self.doubted)

    def __contains__(self, block: int) -> bool:
        return block in self.copies or block in self.stale

    def is_certain(self, block: int) -> bool:
        return block in self.copies and block not in self.doubted

    def store(self, blocks: list[int], *, counts_copies: bool, doubted: bool) -> None:
        copies, stale = self.copies, self.stale
        for block in blocks:
            if block in copies:
                copies[block] += counts_copies
                self.repeated_stores += 1
            else:
                copies[block] = 1
                stale.pop(block, None)
        if doubted:
            self.doubted.update(blocks)
        elif self.doubted:
            self.doubted.difference_update(blocks)
        self.stored += len(blocks)
        self.peak = max(self.peak, self.num_live)
        if self.stored > 2 * self._marks[-1][0]:
            self._marks.append((self.stored, self.num_live))

    def remove(self, blocks: list[int]) -> list[int]:
        """Returns the blocks whose last copy went."""
        copies, gone = self.copies, []
        for block in blocks:
            home = copies if block in copies else self.stale
            count = home.pop(block, 0)
            if count == 1:
                gone.append(block)
            elif count == 0:
                self.unknown_removals += 1
            else:
                home[block] = count - 1
                if home is copies:  # vLLM can repeat a store on a hit, with no removal to match
                    self.doubted.add(block)
        if self.doubted:
            self.doubted.difference_update(gone)
        self.removed += len(blocks)
        return gone

    def rename(self, blocks: list[int], names: list[int]) -> None:
        """Those that are live go on under other names, which counts as no store or removal."""
        for block, name in zip(blocks, names):
            if block in self.copies:
                self.copies[name] = self.copies.pop(block)

    def lose_track(self) -> None:
        self.stale.update(self.copies)
        self.copies, self.doubted = {}, set()

    def clear(self) -> None:
        self.cleared += self.num_live
        self.copies, self.stale, self.doubted = {}, {}, set()

    def summary(self, group: str, tier: str, orphans: set[int] | None) -> TierUse:
        stored_then, live_then = max(mark for mark in self._marks if 2 * mark[0] <= self.stored)
        stored_since = self.stored - stored_then
        return TierUse(
            group=group,
            tier=tier,
            live=self.num_live,
            peak=self.peak,
            stored=self.stored,
            removed=self.removed,
            cleared=self.cleared,
            stored_per_removed=self.stored / self.removed if self.removed else None,
            growth=(self.num_live - live_then) / stored_since if stored_since else None,
            orphans=None if orphans is None else sum(block in self for block in orphans),
            repeated_stores=self.repeated_stores,
            unknown_removals=self.unknown_removals,
        )
