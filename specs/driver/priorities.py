"""What each cached block's priority should be, by the rules in the manual.

The events say which blocks a sequence stored, reused and let go. The values come from the calls'
`Retention` and the clock alone: those that the events carry are never read.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, TypeAlias

from kvstate import Retention, Snapshot
from kvstate.model import (
    Admitted,
    Advanced,
    Checkpointed,
    Copied,
    Deduplicated,
    Event,
    Evicted,
    Finished,
    Forked,
    Layout,
    LeafFreed,
    ModelState,
    Moved,
    Phase,
    Promoted,
    Released,
    Relocated,
    Rematched,
    Reprioritized,
    Reused,
    Stored,
    unpack_tokens,
)
from kvstate.model.events import blocks_freed
from specs.driver.blocks import phase
from specs.driver.failures import Check, CheckFailed, require

DEFAULT = 35
Wish: TypeAlias = tuple[int | None, float | None]  # a priority, if one is named, and its duration


class Request(NamedTuple):
    retention: Retention | None
    prompt_length: int
    num_reused_blocks: int  # whole ones

    def wish(self, index: int, size: int, window: int | None) -> Wish:
        """For the block with this index. Behind a window, the best of those whose hits need it."""
        if self.retention is None:
            return None, None
        num_ahead = 0 if window is None else -(-(window - 1) // size) - 1
        starts = range((index + 1) * size, (index + 1 + num_ahead) * size, size)
        if self.retention.decode_priority is None:  # such blocks may never exist
            starts = range(starts.start, min(starts.stop, self.prompt_length), size)
        wishes = map(self._wish_at, [index * size, *starts])
        return max(wishes, key=lambda wish: DEFAULT if wish[0] is None else wish[0])

    def _wish_at(self, token: int) -> Wish:
        assert self.retention is not None
        if token >= self.prompt_length:
            return self.retention.decode_priority, self.retention.decode_duration
        for span in self.retention.ranges:
            if span.start <= token < (span.end or inf):
                return span.priority, span.duration
        return None, None


@dataclass(slots=True)
class Expected:
    index: int
    is_partial: bool
    priority: int
    duration: float | None = None
    released_at: float = inf
    passed: bool = False  # of a sparse window, and so far let go only by windows that moved on


class Priorities:
    def __init__(self, layout: Layout) -> None:
        self.next_retention: Retention | None = None  # of the `admit` that is being called
        self.lost_passed_blocks: set[int] = set()  # the groups that did, in this step
        self._layout = layout
        self._requests: dict[int | None, Request] = {}  # by sequence
        self._blocks: list[dict[int, Expected]] = [{} for _ in layout.groups]  # stale if uncached
        if layout.shared_blocks:
            self._blocks = self._blocks[:1] * len(self._blocks)

    def apply(self, event: Event, model: ModelState, now: float, has_queue: bool) -> None:
        """With a queue, a waiting request may want a passed block."""
        blocks, size = self._blocks[event.group], self._layout.tokens_per_block
        match event:
            case Admitted():
                retention, self.next_retention = self.next_retention, None
                length, hit = len(unpack_tokens(event.tokens)), event.num_reused_tokens
                self._requests[event.sequence] = Request(retention, length, hit // size)
            case Rematched():
                request, end = self._requests[event.sequence], len(unpack_tokens(event.tokens))
                self._requests[event.sequence] = request._replace(num_reused_blocks=end // size)
            case Forked():
                self._requests[event.sequence] = self._requests[event.parent]
            case Finished():
                del self._requests[event.sequence]
            case Stored():
                end = event.start * size + len(unpack_tokens(event.tokens))
                before = [blocks[old].priority for old in event.replaced]
                for offset, block in enumerate(event.blocks):
                    index, priority = event.start + offset, before[offset] if before else DEFAULT
                    blocks[block] = Expected(index, end < (index + 1) * size, priority)
                    blocks[block].passed = self._is_sparse(event.group) and not before
                    self._renew(event, block)
            case Checkpointed():
                index = (len(unpack_tokens(event.tokens)) - 1) // size
                blocks[event.target] = Expected(index, False, DEFAULT, released_at=now)
                self._renew(event, event.target)
            case Reused() if event.reason == "request":
                whole = self._requests[event.sequence].num_reused_blocks
                whole += event.group == self._layout.recurrent  # a state in mid-block too
                for block in event.blocks[: max(0, whole - event.start)]:
                    self._renew(event, block)
            case Deduplicated() | Advanced():
                for block in event.cached:
                    self._renew(event, block)
                if isinstance(event, Advanced):  # letting go of a duplicate lets go of its twin
                    blocks.update(zip(event.blocks, [blocks[twin] for twin in event.cached]))
            case Released() | Copied():
                for block in event.blocks if isinstance(event, Released) else [event.source]:
                    if block in blocks:
                        blocks[block].released_at = now
                        blocks[block].passed &= event.reason == "window"
                for block in blocks_freed(event):
                    blocks.pop(block, None)
            case Evicted() | LeafFreed() if any(blocks[block].passed for block in event.blocks):
                self.lost_passed_blocks.add(event.group)
            case Moved() if not has_queue and any(blocks[block].passed for block in event.blocks):
                raise CheckFailed(Check.WINDOWS_ARE_KEPT, f"passed blocks are offloaded: {event}")
            case Promoted():
                blocks.update(zip(event.blocks, [blocks.pop(twin) for twin in event.cached]))
            case Moved() | Relocated():
                pairs = zip(event.blocks, event.targets)
                blocks.update({new: blocks.pop(old) for old, new in pairs if old in blocks})
            case Reprioritized() if event.reason == "expire":
                for block in event.blocks:
                    due = self._is_due(model, event.group, block, now)
                    require(due, Check.PRIORITY_AS_ASKED, "block {} expires too soon", block)
                    blocks[block].priority, blocks[block].duration = DEFAULT, None
            case Reprioritized() if blocks[event.blocks[-1]].is_partial:
                self._renew(event, event.blocks[-1])  # no other event tells of a tail's twin

    def compare(self, snapshot: Snapshot) -> None:
        for run in snapshot.runs:
            for block in run.blocks:
                expected = self._blocks[run.group][block]
                same = (run.priority, run.duration) == (expected.priority, expected.duration)
                require(same, Check.PRIORITY_AS_ASKED, "{} should be {}", run, expected)

    def due(self, model: ModelState, now: float) -> list[int]:
        return [
            block
            for group, blocks in enumerate(self._blocks)
            for block in blocks
            if self._is_due(model, group, block, now)
        ]

    def _renew(self, event: Event, block: int) -> None:
        expected, layout = self._blocks[event.group][block], self._layout
        priority, expected.duration = self._requests[event.sequence].wish(
            expected.index, layout.tokens_per_block, layout.groups[event.group].window
        )
        expected.priority = expected.priority if priority is None else priority

    def _is_sparse(self, group: int) -> bool:
        return self._layout.sparse_windows and self._layout.groups[group].window is not None

    def _is_due(self, model: ModelState, group: int, block: int, now: float) -> bool:
        expected = self._blocks[group][block]
        if expected.duration is None or now < expected.released_at + expected.duration:
            return False
        return phase(model, group, block) is Phase.IDLE
