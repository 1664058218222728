"""One group's live state, and what each event does to it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from kvstate.model import events as ev
from kvstate.model.terms import (
    NO_BLOCK,
    TOKEN_BYTES,
    Blocks,
    Layout,
    Media,
    ReuseScope,
    Tier,
    block_list,
)
from kvstate.state.arena import Renumbering
from kvstate.state.counters import FOR_LACK_OF_ROOM, Counters
from kvstate.state.kinds import kind_of
from kvstate.state.run import Run
from kvstate.state.search import common_tokens, media_starts, stop_at_media, walk
from kvstate.state.sequence import Table
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE, HOST, Tree

_NO_BLOCKS = block_list([NO_BLOCK])


class Group:
    def __init__(self, layout: Layout, index: int, space: BlockSpace, counters: Counters) -> None:
        self.index = index
        self.size = layout.tokens_per_block
        self.kind = kind_of(layout.groups[index], self.size)
        self.is_sparse = layout.sparse_windows and layout.groups[index].window is not None
        self.space = space
        self.tree = Tree(index, self.kind, space.num_ids, space.policies, layout.partial_reuse)
        space.trees.append(self.tree)
        self.tables: dict[int | None, Table] = {}  # by sequence
        self.listers: dict[int, set[int | None]] = {}  # of each private block that several list
        self.twins: dict[int, int] = {}  # for each duplicate, the cached block that it stands for
        self.num_in_use = [0, 0]  # blocks that are not blank, by tier
        self._blanks = space.blanks
        self._counters = counters

    # Reading

    def path(self, table: Table, start: int, end: int) -> Blocks:
        """The cached blocks that the table's entries `[start, end)` are, or stand for."""
        blocks = table.blocks[start:end]
        return block_list(map(self.twins.get, blocks, blocks)) if self.twins else blocks

    def last_run(self, table: Table) -> Run | None:
        """The run at the end of the table's path."""
        if table.num_stored == table.first:
            return None
        block = table.blocks[table.num_stored - 1]
        return self.tree.runs[self.tree.run_id_of[self.twins.get(block, block)]]

    def end_in_tokens(self, run: Run) -> int:
        return run.start * self.size + len(run.tokens) // TOKEN_BYTES

    def num_full(self, table: Table) -> int:
        """Where the path's full blocks end. A leaf stays partly filled if its twin is unwritten."""
        run = self.last_run(table)
        return table.num_stored if run is None else self.end_in_tokens(run) // self.size

    def private_blocks(self, table: Table, start: int, end: int) -> Blocks:
        """Those of the table's entries `[start, end)` that are not in the tree."""
        if self.twins and start < table.num_stored:
            on_path = table.blocks[start : min(end, table.num_stored)]
            duplicates = block_list(filter(self.twins.__contains__, on_path))
            return duplicates + table.blocks[table.num_stored : end]
        return table.blocks[start if start > table.num_stored else table.num_stored : end]

    def num_idle_among(self, blocks: Blocks, moved: Renumbering) -> int:
        return sum(moved.count(r.blocks) for r in self.tree.runs_among(blocks) if not r.holders)

    def first_writable(self, table: Table) -> int:
        """The index from which the table's blocks are private, partly filled or unwritten."""
        index, run = self.num_full(table), self.last_run(table)
        while run is not None and not run.written:
            index, run = run.start, run.parent
        return max(index, table.first)

    def is_shared(self, private: Blocks) -> bool:
        return bool(self.listers) and not self.listers.keys().isdisjoint(private)

    def is_sole_holder(self, table: Table, index: int) -> bool:
        block = table.blocks[index]
        if index >= table.num_stored or block in self.twins:
            return block not in self.listers
        return self.tree.run_of(block).holders == 1

    def sharers(self, owner: int | None, start: int, private: Blocks) -> dict[int | None, range]:
        """The other sequences that list some of the owner's private blocks, with their indices."""
        found: dict[int | None, range] = {}
        for index, block in enumerate(private, start) if self.is_shared(private) else ():
            for sequence in self.listers.get(block, ()):
                found[sequence] = range(
                    found[sequence][0] if sequence in found else index, index + 1
                )
        found.pop(owner, None)
        return found

    def successors(self, cached: Blocks) -> dict[int, int]:
        """A duplicate for each of these blocks that only duplicates still hold."""
        wanted = set(cached)
        heirs: dict[int, int] = {}
        holders: Counter[int] = Counter()
        for duplicate, twin in self.twins.items():
            if twin in wanted:
                heirs.setdefault(twin, duplicate)
                holders[twin] += len(self.listers.get(duplicate, ())) or 1
        unlisted = (b for b in cached if b in heirs and holders[b] == self.tree.run_of(b).holders)
        return {twin: heirs[twin] for twin in unlisted}

    # Events

    def forked(self, parent: int, child: int) -> Table:
        source = self.tables[parent]
        table = Table(source.blocks[:], source.first, source.first)
        self.hold_path(table, source.first, source.num_stored)
        for block in self.private_blocks(table, table.first, len(table.blocks)):
            self.listers.setdefault(block, {parent}).add(child)
        return table

    def reused(self, event: ev.Reused) -> None:
        table = self.tables[event.sequence]
        if event.start > len(table.blocks):
            _pad(table, event.start)
        table.blocks += event.blocks
        self.hold_path(table, event.start, len(table.blocks))

    def allocated(self, event: ev.Allocated) -> None:
        table = self.tables[event.sequence]
        if event.start > len(table.blocks):
            _pad(table, event.start)
        table.blocks += event.blocks
        self._blanks[DEVICE].take(event.blocks)
        self.num_in_use[DEVICE] += len(event.blocks)

    def copied(self, event: ev.Copied) -> None:
        table = self.tables[event.sequence]
        self._take(DEVICE, block_list([event.target]))
        self._let_go(table, event.start, event.start + 1, event)
        table.blocks[event.start] = event.target
        table.num_stored = min(table.num_stored, event.start)

    def stored(self, event: ev.Stored) -> None:
        tree, table, blocks = self.tree, self.tables[event.sequence], event.blocks
        sharers = self._take_sharers(event) if self.listers else None
        if event.parent is None:
            parent, table.bridge = table.bridge or tree.root(event.scope), None
            self._store_below(parent, event)
        elif (
            (parent := tree.runs[tree.run_id_of[event.parent]]).holders == 1
            and not (parent.children or sharers or event.media)
            and parent.passed is self.is_sparse
            and parent.priority == event.priority
            and parent.duration == event.duration
            and parent.writer == (None if event.written else event.sequence)
        ):
            tree.extend(parent, event.tokens, blocks)
        else:
            self._store_below(parent, event)
        table.num_stored += len(blocks)
        if sharers:
            for sequence, span in sharers.items():
                self.hold_path(self.tables[sequence], span.start, span.stop)
        if event.replaced:
            self._give(HOST, event.replaced)

    def deduplicated(self, event: ev.Deduplicated) -> None:
        start, own = event.start, range(event.start, event.start + len(event.blocks))
        for sequence, span in {event.sequence: own, **self._take_sharers(event)}.items():
            table = self.tables[sequence]
            cached = event.cached[span.start - start : span.stop - start]
            table.blocks[span.start : span.stop], table.bridge = cached, None
            self.hold_path(table, span.start, span.stop)
        self._give(DEVICE, event.blocks)

    def advanced(self, event: ev.Advanced) -> None:
        own = range(event.start, event.start + len(event.blocks))
        sharers = self.sharers(event.sequence, event.start, event.blocks)
        self.twins.update(zip(event.blocks, event.cached))
        self.tables[event.sequence].bridge = None
        for sequence, span in {event.sequence: own, **sharers}.items():
            self.hold_path(self.tables[sequence], span.start, span.stop)

    def promoted(self, event: ev.Promoted) -> None:
        heirs = dict(zip(event.cached, event.blocks))
        for run in self.tree.carve(event.cached):
            self.tree.replace_blocks(run, block_list(map(heirs.__getitem__, run.blocks)), DEVICE)
        for block in event.blocks:
            del self.twins[block]
            self.listers.pop(block, None)
        self.twins = {block: heirs.get(twin, twin) for block, twin in self.twins.items()}
        self._give(DEVICE, event.cached)

    def bridged(self, event: ev.Bridged) -> None:
        bridge = self.make_positions(event.scope, event.tokens, event.media)
        self.tables[event.sequence].bridge = bridge

    def written(self, event: ev.Written) -> None:
        table = self.tables.get(event.sequence)
        for run in reversed(self.tree.carve(event.blocks)):
            self.tree.set_written(run)
            if table is not None and table.first < run.start < table.num_stored:
                self.tree.join_held(run)  # as if it had been stored written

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
            self._give(DEVICE, event.freed)
            for block in self.twins.keys() & event.freed if self.twins else ():
                del self.twins[block]

    def leaf_freed(self, event: ev.LeafFreed) -> None:
        if event.reason in FOR_LACK_OF_ROOM:
            self._counters.count_eviction(1, event.time, self.tree.run_of(event.blocks[0]))
        if self.tree.run_of(event.blocks[0]).holders == 1:
            self.tables[event.sequence].num_stored -= 1
        else:
            self._make_private(event.blocks)
        self.tree.remove(event.blocks)

    def evicted(self, event: ev.Evicted) -> None:
        tree, blocks = self.tree, event.blocks
        if event.reason in FOR_LACK_OF_ROOM:
            self._counters.count_eviction(len(blocks), event.time, tree.run_of(blocks[-1]))
        tree.remove(blocks)
        self._give(event.tier, blocks)

    def subtree_released(self, event: ev.SubtreeReleased) -> None:
        if event.reason in FOR_LACK_OF_ROOM:
            for run in self.tree.carve(event.blocks):
                self._counters.count_eviction(len(run.blocks), event.time, run)
        if len(event.freed) < len(event.blocks):
            self._make_private(event.blocks)
        self.tree.remove(event.blocks)
        self._give(event.tier, event.freed)

    def moved(self, event: ev.Moved) -> None:
        self._take(event.tier, event.targets)
        for run in self.tree.carve(event.blocks):
            targets = event.targets[run.start - event.start : run.end - event.start]
            self.tree.replace_blocks(run, targets, event.tier)
            if event.tier is HOST:
                self.tree.join_below(run)
        if event.tier is DEVICE:
            table = self.tables[event.sequence]
            table.blocks[event.start : event.start + len(event.targets)] = event.targets
            self._counters.onboarded_blocks += len(event.blocks)
        else:
            self._counters.offloaded_blocks += len(event.blocks)
        self._give(HOST if event.tier is DEVICE else DEVICE, event.blocks)

    def reprioritized(self, event: ev.Reprioritized) -> None:
        for run in self.tree.carve(event.blocks):
            self.tree.set_retention(run, event.priority, event.duration)

    def relocated(self, event: ev.Relocated, moved: Renumbering, listing: Iterable[Table]) -> None:
        """`listing` has the tables that list one of the blocks."""
        heirs = dict(zip(event.blocks, event.targets))
        for run in self.tree.runs_among(event.blocks):
            self.tree.renumber(run, moved(run.blocks))
        for table in listing:
            table.blocks[:] = moved(table.blocks)
        for block in self.listers.keys() & heirs.keys():
            self.listers[heirs[block]] = self.listers.pop(block)
        self.twins = {block: heirs.get(twin, twin) for block, twin in self.twins.items()}
        self._take(event.tier, event.targets)
        self._give(event.tier, event.blocks)
        self._counters.relocated_blocks += len(heirs)

    # The edits that events share

    def make_positions(self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...]) -> Run:
        """The run that ends with these tokens. Positions that are new have no blocks."""
        tree, size, starts = self.tree, self.tree.block_bytes, media_starts(media, self.size)
        above, end = tree.root(scope), -(-len(tokens) // size)
        path, depth = walk(above, tokens, len(tokens) // size, starts, size)
        if path:
            above = path[-1]
            above = tree.split(above, depth - above.start) if depth < above.end else above
        while depth < end:
            stop = stop_at_media(list(starts), depth, end)
            part = tokens[depth * size : stop * size]
            run = tree.new_run(scope, depth, part, block_list(), starts.get(depth, ()), None)
            tree.add(above, run)
            above, depth = run, stop
        return above

    def hold_path(self, table: Table, start: int, end: int) -> None:
        """The table's path goes on over its entries `[start, end)`."""
        tree = self.tree
        for run in tree.carve(
            self.path(table, start, end) if self.twins else table.blocks[start:end]
        ):
            tree.hold(run)
        table.num_stored = end

    def _take(self, tier: Tier, blocks: Blocks) -> None:
        self._blanks[tier].take(blocks)
        self.num_in_use[tier] += len(blocks)

    def _give(self, tier: Tier, blocks: Blocks) -> None:
        self._blanks[tier].give(blocks)
        self.num_in_use[tier] -= len(blocks)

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
            parent.passed = self.is_sparse and parent.tier is None
            tree.replace_blocks(parent, event.blocks[done : done + count], DEVICE)
            tree.hold(parent)
            tree.set_retention(parent, event.priority, event.duration)
            done += count
        if done < len(event.blocks):
            media: tuple[Media, ...] = () if done else event.media
            tokens, blocks = event.tokens[done * size :], event.blocks[done:]
            run = tree.new_run(event.scope, event.start + done, tokens, blocks, media, DEVICE)
            run.holders, run.priority, run.duration = 1, event.priority, event.duration
            run.passed = self.is_sparse
            run.writer = None if event.written else event.sequence
            tree.add(parent, run)

    def _let_go(self, table: Table, start: int, end: int, event: ev.Event) -> None:
        tree, listers = self.tree, self.listers
        if start < table.num_stored:
            if start == table.first and end >= table.num_stored:  # all of its path: no run is cut
                run = self.last_run(table)
                while run is not None and run.end > start:
                    tree.let_go(run, event)
                    run = run.parent
            else:
                for run in tree.carve(self.path(table, start, min(end, table.num_stored))):
                    tree.let_go(run, event)
        if listers:
            for block in listers.keys() & self.private_blocks(table, start, end):
                listers[block].remove(event.sequence)
                if len(listers[block]) == 1:
                    del listers[block]

    def _take_sharers(self, event: ev.Stored | ev.Deduplicated) -> dict[int | None, range]:
        """The blocks stop being private, so their other holders are counted by runs instead."""
        sharers = self.sharers(event.sequence, event.start, event.blocks)
        for block in event.blocks if sharers else ():
            self.listers.pop(block, None)
        return sharers

    def _make_private(self, leaving: Blocks) -> None:
        """Before held blocks leave the tree, end every path above them."""
        held = {run for run in self.tree.carve(leaving) if run.holders}
        ends = {run.end for run in held}
        listers: dict[int, set[int | None]] = defaultdict(set)
        for sequence, table in self.tables.items():
            while table.num_stored in ends and (run := self.last_run(table)) and run in held:
                table.num_stored = run.start
                for block in table.blocks[run.start : run.end] if run.holders > 1 else ():
                    listers[block].add(sequence)
        self.listers |= {block: found for block, found in listers.items() if len(found) > 1}
        if self.twins:
            self.twins = {b: t for b, t in self.twins.items() if self.tree.run_of(t) not in held}


def _pad(table: Table, first: int) -> None:
    """An empty table's blocks begin here, with the rest behind the window."""
    table.blocks += _NO_BLOCKS * (first - len(table.blocks))
    table.first = table.num_stored = first
