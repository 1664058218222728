"""One attention group's live state, and what each event does to it."""

from collections import Counter
from collections.abc import Sequence

from kvstate.model import events as ev
from kvstate.model.terms import NO_BLOCK, TOKEN_BYTES, Blocks, GroupLayout, Layout, block_list
from kvstate.state.blanks import BlankCount, BlankStack
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.search import common_tokens
from kvstate.state.tree import DEVICE, HOST, Tree

_NO_BLOCKS = block_list([NO_BLOCK])


class Table:
    """A sequence's blocks in one group.

    `[0, first)` lie behind the window, `[first, num_stored)` are a path in the tree, and the rest
    are private. The path begins and ends at the edge of a run, so runs can count their holders.
    """

    __slots__ = ("blocks", "first", "num_stored")

    def __init__(self, blocks: Blocks, first: int = 0, num_stored: int = 0) -> None:
        self.blocks = blocks
        self.first = first
        self.num_stored = num_stored


class Group:
    def __init__(self, layout: Layout, index: int, policies: Sequence[EvictionPolicy]) -> None:
        """Without `policies` the group can follow events but not decide them."""
        self.index = index
        self.layout: GroupLayout = layout.groups[index]
        block_bytes = layout.tokens_per_block * TOKEN_BYTES
        self.tree = Tree(
            self.layout, block_bytes, policies, layout.partial_reuse and bool(policies)
        )
        blanks = BlankStack if policies else BlankCount
        num_blocks = self.layout.num_blocks
        self.blanks = (blanks(0, num_blocks), blanks(num_blocks, self.layout.host_blocks))
        self.tables: dict[int | None, Table] = {}  # by sequence
        self.extra_holders: Counter[int] = Counter()  # of private blocks, beyond the first

    @property
    def num_available(self) -> int:
        return self.blanks[DEVICE].count + self.tree.num_idle[DEVICE]

    def last_run(self, table: Table) -> Run | None:
        """The run at the end of the table's path."""
        if table.num_stored == table.first:
            return None
        return self.tree.run_of(table.blocks[table.num_stored - 1])

    def is_shared(self, private: Blocks) -> bool:
        return bool(self.extra_holders) and not self.extra_holders.keys().isdisjoint(private)

    def sharers(self, owner: Table, start: int, private: Blocks) -> list[tuple[int, int, int]]:
        """The other sequences that hold some of the owner's private blocks, with their ranges."""
        found = []
        for sequence, table in self.tables.items():
            low = high = max(start, table.first)
            end = min(start + len(private), len(table.blocks))
            while high < end and table.blocks[high] == private[high - start]:
                high += 1
            if high > low and table is not owner and sequence is not None:
                found.append((sequence, low, high))
        return found

    def fork(self, parent: Table) -> Table:
        table = Table(parent.blocks[:], parent.first)
        self.hold_path(table, parent.first, parent.num_stored)
        self.extra_holders.update(parent.blocks[parent.num_stored :])
        return table

    def hold_path(self, table: Table, start: int, end: int) -> None:
        """The table's blocks `[start, end)` are cached, and continue its path."""
        tree = self.tree
        for run in tree.carve(table.blocks[start:end]):
            tree.hold(run)
        table.num_stored = end

    def reused(self, event: ev.Reused) -> None:
        table = self.tables[event.sequence]
        if event.start and not table.blocks:
            table.first = event.start
            table.blocks += _NO_BLOCKS * event.start
        table.blocks += event.blocks
        self.hold_path(table, event.start, len(table.blocks))

    def allocated(self, event: ev.Allocated) -> None:
        self.blanks[DEVICE].take(len(event.blocks))
        self.tables[event.sequence].blocks += event.blocks

    def copied(self, event: ev.Copied) -> None:
        table = self.tables[event.sequence]
        self.blanks[DEVICE].take(1)
        self._let_go(table, event.start, event.start + 1, event)
        table.blocks[-1] = event.target
        table.num_stored = min(table.num_stored, event.start)

    def stored(self, event: ev.Stored) -> None:
        tree, table, blocks = self.tree, self.tables[event.sequence], event.blocks
        sharers = self._take_sharers(table, event.start, blocks) if self.extra_holders else ()
        parent = tree.root(event.scope) if event.parent is None else tree.run_of(event.parent)
        if (
            not (parent.children or sharers or event.media)
            and parent.holders == 1
            and parent.priority == event.priority
            and parent.duration == event.duration
        ):
            tree.extend(parent, event.tokens, blocks)
        else:
            self._store_below(parent, event)
        table.num_stored = event.start + len(blocks)
        for other, low, high in sharers:
            self.hold_path(other, low, high)
        if event.replaced:
            self.blanks[HOST].give(event.replaced)

    def deduplicated(self, event: ev.Deduplicated) -> None:
        owner, start = self.tables[event.sequence], event.start
        sharers = self._take_sharers(owner, start, event.blocks)
        for table, low, high in [(owner, start, start + len(event.blocks)), *sharers]:
            table.blocks[low:high] = event.cached[low - start : high - start]
            self.hold_path(table, low, high)
        self.blanks[DEVICE].give(event.blocks)

    def released(self, event: ev.Released) -> None:
        table = self.tables[event.sequence]
        start, end = event.start, event.start + len(event.blocks)
        self._let_go(table, start, end, event)
        if end == len(table.blocks):
            del table.blocks[start:]
            if start < table.num_stored:
                table.num_stored = start
        else:
            table.blocks[start:end] = _NO_BLOCKS * (end - start)
            table.first, table.num_stored = end, max(table.num_stored, end)
        if event.freed:
            self.blanks[DEVICE].give(event.freed)

    def leaf_freed(self, event: ev.LeafFreed) -> None:
        if self.tree.run_of(event.blocks[0]).holders == 1:
            self.tables[event.sequence].num_stored -= 1
        else:
            self._make_private(event.blocks)
        self.tree.remove(event.blocks)

    def evicted(self, event: ev.Evicted) -> None:
        self.tree.remove(event.blocks)
        self.blanks[event.tier].give(event.blocks)

    def subtree_released(self, event: ev.SubtreeReleased) -> None:
        if len(event.freed) < len(event.blocks):
            self._make_private(event.blocks)
        self.tree.remove(event.blocks)
        self.blanks[event.tier].give(event.freed)

    def moved(self, event: ev.Moved) -> None:
        self.blanks[event.tier].take(len(event.targets))
        for run in self.tree.carve(event.blocks):
            targets = event.targets[run.start - event.start : run.end - event.start]
            self.tree.replace_blocks(run, targets, event.tier)
            if event.tier is HOST:
                self.tree.join_below(run)
        if event.tier is DEVICE:
            table = self.tables[event.sequence]
            table.blocks[event.start : event.start + len(event.targets)] = event.targets
        self.blanks[HOST if event.tier is DEVICE else DEVICE].give(event.blocks)

    def reprioritized(self, event: ev.Reprioritized) -> None:
        for run in self.tree.carve(event.blocks):
            self.tree.set_retention(run, event.priority, event.duration)

    def _store_below(self, parent: Run, event: ev.Stored) -> None:
        """Fill the positions that exist already, behind a window or on the host; add the rest."""
        tree, size, done = self.tree, self.tree.block_bytes, 0
        while parent.children and done < len(event.blocks):
            first_block = event.tokens[done * size : (done + 1) * size]
            run = parent.children.get(
                (first_block, event.media) if event.media and not done else first_block
            )
            if run is None:
                break
            count = max(
                1, common_tokens(run.tokens, event.tokens, done * size) * TOKEN_BYTES // size
            )
            parent = tree.split(run, count) if run.start + count < run.end else run
            tree.replace_blocks(parent, event.blocks[done : done + count], DEVICE)
            tree.hold(parent)
            tree.set_retention(parent, event.priority, event.duration)
            done += count
        if done < len(event.blocks):
            tokens = bytearray(event.tokens[done * size :])
            media = () if done else event.media
            run = Run(event.scope, event.start + done, tokens, event.blocks[done:], media, DEVICE)
            run.holders, run.priority, run.duration = 1, event.priority, event.duration
            tree.add(parent, run)

    def _let_go(self, table: Table, start: int, end: int, event: ev.Event) -> None:
        tree, extra_holders = self.tree, self.extra_holders
        if start < table.num_stored:
            for run in tree.carve(
                table.blocks[start : end if end < table.num_stored else table.num_stored]
            ):
                tree.let_go(run, event)
        if extra_holders:
            for block in extra_holders.keys() & table.blocks[max(start, table.num_stored) : end]:
                extra_holders[block] -= 1
                if not extra_holders[block]:
                    extra_holders.pop(block)

    def _take_sharers(
        self, owner: Table, start: int, private: Blocks
    ) -> list[tuple[Table, int, int]]:
        """These blocks stop being private, so their other holders are counted by runs instead."""
        if not self.is_shared(private):
            return []
        for block in private:
            self.extra_holders.pop(block, None)
        return [(self.tables[s], low, high) for s, low, high in self.sharers(owner, start, private)]

    def _make_private(self, leaving: Blocks) -> None:
        """Before held blocks leave the tree, end every path above them."""
        held = {run for run in self.tree.carve(leaving) if run.holders}
        ends = {run.end for run in held}
        for table in [table for table in self.tables.values() if table.num_stored in ends]:
            while (run := self.last_run(table)) is not None and run in held:
                table.num_stored = run.start
        for run in held:
            if run.holders > 1:
                self.extra_holders.update(dict.fromkeys(run.blocks, run.holders - 1))
