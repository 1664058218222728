"""One group's prefix tree, and the few edits that events are made of.

Each edit keeps the counts and indexes in step, and tells the policies which runs they may evict.
Where runs begin and end is representation: splitting one changes no fact.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from sortedcontainers import SortedList

from kvstate.model.events import Event
from kvstate.model.terms import (
    DEFAULT_PRIORITY,
    TOKEN_BYTES,
    Blocks,
    Media,
    ReuseScope,
    Tier,
    block_list,
)
from kvstate.state.kinds import GroupKind
from kvstate.state.policy import EvictionPolicy
from kvstate.state.queue import RunQueue
from kvstate.state.run import Run, Unlinker
from kvstate.untracking import MOST_TRACKED, untrack

DEVICE, HOST = Tier.DEVICE, Tier.HOST
_ID_TYPE, _INDEX_TYPE = np.dtype(np.int32), np.dtype(np.intp)
_ID_BYTES = _ID_TYPE.itemsize
_MOST_CHILDREN_SCANNED = 8
_FEW_BLOCKS = 24  # up to here a Python loop is faster than a numpy call


class Tree:
    def __init__(
        self,
        group: int,
        kind: GroupKind,
        num_ids: int,
        policies: Sequence[EvictionPolicy],
        partial_reuse: bool,
    ) -> None:
        """`policies` has one for each tier, or none in a state that only follows events."""
        self.group = group
        self.block_bytes = kind.size * TOKEN_BYTES
        self.evicts_interior = kind.evicts_interior
        self.policies = policies
        self.roots: dict[ReuseScope, Run] = {}
        self.num_cached = [0, 0]  # by tier
        self.num_idle = [0, 0]
        self.deadlines = RunQueue()  # idle runs whose priority will expire
        self._sorts_keys = partial_reuse and bool(policies)
        self.runs: dict[int, Run] = {}
        self._free_ids: list[int] = []
        self._unlinker = Unlinker(self.runs)
        self.run_id_of = array("i", [0]) * num_ids
        self._run_ids = np.frombuffer(self.run_id_of, np.int32)

    def run_of(self, block: int) -> Run:
        """The run that has this block, which must be cached."""
        return self.runs[self.run_id_of[block]]

    def has_ever_cached(self, block: int) -> bool:
        return self.run_id_of[block] != 0

    def root(self, scope: ReuseScope) -> Run:
        """The scope's root, made for a caller that is about to give it a child."""
        root = self.roots.get(scope)
        if root is None:
            root = self.roots[scope] = self.new_run(scope, 0, b"", block_list(), (), None)
        return root

    def new_run(
        self,
        scope: ReuseScope,
        start: int,
        tokens: bytes,
        blocks: Blocks,
        media: tuple[Media, ...],
        tier: Tier | None,
    ) -> Run:
        end = start - -len(tokens) // self.block_bytes
        return Run(self.group, scope, start, end, bytearray(tokens), blocks, media, tier)

    def add(self, parent: Run, run: Run) -> None:
        """Hang a new run under `parent`."""
        first_block = bytes(run.tokens[: self.block_bytes])
        run.key = (first_block, run.media) if run.media else first_block
        run.parent = parent
        parent.children[run.key] = run
        self._register(run)
        self._enter_tier(run)
        if parent.offered:
            self._update_evictable(parent)

    def extend(self, run: Run, tokens: bytes, blocks: Blocks) -> None:
        """Lengthen a held leaf on the device."""
        run.tokens += tokens
        run.blocks += blocks
        run.end += len(blocks)
        self.num_cached[DEVICE] += len(blocks)
        if len(blocks) == 1:  # as in a decode step
            self.run_id_of[blocks[0]] = run.id
        else:
            self._point(blocks, run)

    def hold(self, run: Run) -> None:
        run.holders += 1
        if run.holders == 1:
            assert run.tier is not None
            self.num_idle[run.tier] -= len(run.blocks)
            if run.offered or run.duration is not None:
                self._withdraw(run)

    def let_go(self, run: Run, event: Event) -> None:
        run.holders -= 1
        if run.passed:
            run.passed = event.reason == "window"
        if not run.holders:
            assert run.tier is not None
            self.num_idle[run.tier] += len(run.blocks)
            run.last_used, run.idle_since = event.number, event.time
            if self.evicts_interior or not run.device_children:
                self._update_evictable(run)
            if run.duration is not None:
                self._start_timer(run)

    def set_retention(self, run: Run, priority: int, duration: float | None) -> None:
        self._withdraw(run)
        run.priority, run.duration = priority, duration
        self._update_evictable(run)
        self._start_timer(run)

    def set_written(self, run: Run) -> None:
        self._leave_tier(run)
        run.writer = None
        self._enter_tier(run)

    def replace_blocks(self, run: Run, blocks: Blocks, tier: Tier | None) -> None:
        """Give the run's positions other blocks, or none."""
        assert run.parent is not None
        self._leave_tier(run)
        run.blocks, run.tier = blocks, tier
        if run.id > MOST_TRACKED:
            untrack(blocks)
        self._point(blocks, run)
        self._enter_tier(run)
        self._update_evictable(run)
        self._update_evictable(run.parent)
        self._start_timer(run)

    def renumber(self, run: Run, blocks: Blocks) -> None:
        """The run's blocks have moved within their tier, which no policy needs to know."""
        run.blocks[:] = blocks
        self._point(blocks, run)

    def runs_among(self, blocks: Blocks) -> list[Run]:
        """Every run that has one of these blocks, and perhaps some that once had."""
        ids = np.unique(self._run_ids[np.frombuffer(blocks, _ID_TYPE)]).tolist()
        return [self.runs[number] for number in ids if number in self.runs]

    def split(self, run: Run, num_blocks: int) -> Run:
        """Cut off and return the first `num_blocks`. `run` stays the tail, with its children."""
        parent, cut = run.parent, num_blocks * self.block_bytes
        assert parent is not None
        head = Run(
            run.group, run.scope, run.start, run.start + num_blocks,
            run.tokens[:cut], run.blocks[:num_blocks], run.media, run.tier,
            run.holders, run.priority, run.duration, run.writer,
            run.last_used, run.idle_since, run.tag, run.key, parent,
        )  # fmt: skip
        head.device_children, head.passed = int(run.tier is DEVICE), run.passed
        del run.tokens[:cut], run.blocks[:num_blocks]
        run.start, run.media, run.parent = head.end, (), head
        run.key = bytes(run.tokens[: self.block_bytes])
        parent.children[head.key] = head
        head.children[run.key] = run
        self._register(head)
        if self.evicts_interior:
            self._update_evictable(head)
        if head.duration is not None:
            self._start_timer(head)
        return head

    def carve(self, blocks: Blocks) -> list[Run]:
        """Split runs until some consist of exactly these cached blocks; returns them last first."""
        runs = []
        end, packed = len(blocks), blocks.tobytes()  # bytes compare far faster than arrays
        while end:
            last = blocks[end - 1]
            run = self.runs[self.run_id_of[last]]
            if run.blocks[-1] != last:
                run = self.split(run, _index_of(last, run.blocks) + 1)
            count = len(run.blocks)
            if not packed.endswith(run.blocks, 0, end * _ID_BYTES):
                count = _common_suffix(run.blocks, blocks[:end])
                self.split(run, len(run.blocks) - count)
            runs.append(run)
            end -= count
        return runs

    def remove(self, blocks: Blocks) -> None:
        """Take blocks out of the tree, and with them every position that no longer leads to one."""
        run, count = self.runs[self.run_id_of[blocks[-1]]], len(blocks)
        may_be_tail = not run.children  # the usual eviction, which so splits nothing
        if may_be_tail and run.blocks[-count:] == blocks:
            if count < len(run.blocks):
                self._trim(run, count)
            else:
                self._unlink(run)
            return
        for run in self.carve(blocks):
            if run.children:
                self.replace_blocks(run, block_list(), None)
                run.holders, run.priority, run.duration = 0, DEFAULT_PRIORITY, None
                run.writer = None
                self._join_above(run)
                self.join_below(run)
            else:
                self._unlink(run)

    def join_below(self, run: Run) -> None:
        """Merge a run that has left the device with its only child, if that is alike.

        Blocks leave a few at a time, and would otherwise come back as as many runs.
        """
        if len(run.children) == 1:
            self._join_above(*run.children.values())

    def join_held(self, run: Run) -> None:
        """Merge a run with its parent if they are alike. The caller's table holds both."""
        parent = run.parent
        assert parent is not None
        alike = (parent.priority, parent.duration) == (run.priority, run.duration)
        alike &= parent.passed is run.passed
        if alike and parent.holders == run.holders == 1 and _can_absorb(run, parent):
            self._absorb(run, parent)

    def _trim(self, run: Run, count: int) -> None:
        assert run.tier is not None
        run.end -= count
        del run.blocks[-count:], run.tokens[len(run.blocks) * self.block_bytes :]
        self.num_cached[run.tier] -= count
        if not run.holders:
            self.num_idle[run.tier] -= count

    def _unlink(self, run: Run) -> None:
        self._leave_tier(run)
        while (parent := run.parent) is not None:
            del parent.children[run.key]
            self._retire(run)
            run.parent = None
            if parent.children or parent.tier is not None:
                self._update_evictable(parent)
                return
            run = parent
        del self.roots[run.scope]

    def _join_above(self, run: Run) -> None:
        """Merge an idle run with its parent if they are alike."""
        parent = run.parent
        assert parent is not None
        if _can_absorb(run, parent) and (run.tier is None or _are_idle_alike(parent, run)):
            self._absorb(run, parent)

    def _absorb(self, run: Run, parent: Run) -> None:
        above = parent.parent
        assert above is not None
        self._withdraw(parent)
        self._point(parent.blocks, run)
        parent.tokens += run.tokens
        run.blocks[:0] = parent.blocks
        run.tokens, run.start, run.media = parent.tokens, parent.start, parent.media
        run.key, run.parent = parent.key, above
        above.children[run.key] = run
        self._retire(parent)

    def _enter_tier(self, run: Run) -> None:
        parent, tier = run.parent, run.tier
        if parent is None or tier is None:
            return
        self.num_cached[tier] += len(run.blocks)
        if not run.holders:
            self.num_idle[tier] += len(run.blocks)
        if tier is DEVICE:
            parent.device_children += 1
        if parent.sorted_keys is not None:
            if type(run.key) is bytes and run.writer is None:
                parent.sorted_keys.add(run.key)
        elif self._sorts_keys and len(parent.children) > _MOST_CHILDREN_SCANNED:
            parent.sorted_keys = SortedList(
                key
                for key, child in parent.children.items()
                if type(key) is bytes and child.tier is not None and child.writer is None
            )

    def _leave_tier(self, run: Run) -> None:
        parent, tier = run.parent, run.tier
        if parent is None or tier is None:
            return
        self._withdraw(run)
        self.num_cached[tier] -= len(run.blocks)
        if not run.holders:
            self.num_idle[tier] -= len(run.blocks)
        if tier is DEVICE:
            parent.device_children -= 1
        if parent.sorted_keys is not None and type(run.key) is bytes:
            parent.sorted_keys.discard(run.key)

    def _update_evictable(self, run: Run) -> None:
        """Offer the run for eviction if it may go now, and withdraw it if it may not."""
        if run.tier is None or not self.policies:
            return
        below = run.device_children if run.tier is DEVICE else run.children
        may_go = not run.holders and (self.evicts_interior or not below)
        if may_go != run.offered:
            run.offered = may_go
            if may_go:
                self.policies[run.tier].offer(run)
            else:
                self.policies[run.tier].withdraw(run)

    def _withdraw(self, run: Run) -> None:
        if run.offered:
            assert run.tier is not None
            run.offered = False
            self.policies[run.tier].withdraw(run)
        if run.duration is not None:
            self.deadlines.discard(run)

    def _start_timer(self, run: Run) -> None:
        if run.duration is not None and run.tier is not None and not run.holders:
            self.deadlines.add(run, run.idle_since + run.duration)

    def _register(self, run: Run) -> None:
        run.id = self._free_ids.pop() if self._free_ids else len(self.runs) + 1
        self.runs[run.id] = run
        if run.id > MOST_TRACKED:
            untrack(run.blocks)
        self._point(run.blocks, run)

    def _retire(self, run: Run) -> None:
        del self.runs[run.id]
        run.view = None
        self._free_ids.append(run.id)

    def _point(self, blocks: Blocks, run: Run) -> None:
        if len(blocks) > _FEW_BLOCKS:
            self._run_ids[np.frombuffer(blocks, _ID_TYPE).astype(_INDEX_TYPE)] = run.id
        else:
            run_id_of, run_id = self.run_id_of, run.id
            for block in blocks:
                run_id_of[block] = run_id


def _can_absorb(run: Run, parent: Run) -> bool:
    is_only_child = parent.parent is not None and len(parent.children) == 1
    return is_only_child and not run.media and run.tier is parent.tier


def _are_idle_alike(a: Run, b: Run) -> bool:
    same = (a.priority, a.duration, a.last_used) == (b.priority, b.duration, b.last_used)
    return same and a.tag is b.tag and a.passed is b.passed and not (a.holders or b.holders)


def _common_suffix(left: Blocks, right: Blocks) -> int:
    most = min(len(left), len(right))
    if left[-most:] == right[-most:]:
        return most
    differs = np.frombuffer(left[-most:], np.int32) != np.frombuffer(right[-most:], np.int32)
    return int(differs[::-1].argmax())


def _index_of(block: int, blocks: Blocks) -> int:
    """As `blocks.index`, which makes a Python integer of each block that it passes."""
    if len(blocks) <= _FEW_BLOCKS:
        return blocks.index(block)
    return blocks.index(block, int((np.frombuffer(blocks, np.int32) == block).argmax()))
