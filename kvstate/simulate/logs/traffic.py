"""From a log's events back to the calls that the engine made, without what the cache decided."""

import heapq
from collections import deque
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise
from operator import methodcaller
from typing import Any

from msgspec.structs import asdict

from kvstate.log import Checkpoint, Gap, LogReader
from kvstate.model import Media, ReuseScope, Snapshot, Tier
from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.retention import PriorityRange, Retention
from kvstate.simulate.logs.prefixes import Drops, Prefix, cached_prefixes, pinned_prefixes
from kvstate.simulate.logs.stories import Action, Page, Step, Story

# How far the steps stay behind the reading.
_LAG_STEPS = 250_000
_LAG_BYTES = 128 << 20  # of prompts

_NOBODY = Story(None, "start", ReuseScope(), (), b"", 0, 1)
_NAMING = ev.Stored | ev.Deduplicated | ev.Advanced
_DROPPING = ev.SubtreeReleased | ev.Detached


class Traffic:
    def __init__(self, reader: LogReader, *, with_queue: bool) -> None:
        self.reader, self.layout = reader, reader.header.layout
        self.prompt_tokens = self.reused_tokens = 0  # as the log has them
        self.last_event = -1
        self.gaps: list[Gap] = []
        self.num_late = 0  # events whose tokens were needed before they had been read
        self.stops_at_checkpoints = self.layout.recurrent is None
        self.has_store = False
        self._size = self.layout.tokens_per_block
        self._stories: dict[int | None, Story] = {}
        self._steps: deque[Step] = deque()
        self._with_queue = with_queue
        self._expected: list[tuple[int, int, int, Story]] = []  # a heap: since, arrival, rank
        self._drops = Drops(reader)
        self._time, self._lag_bytes = 0.0, 0

    @property
    def share_read(self) -> float:
        first = self.reader.first_event
        return (self.last_event - first) / max(1, self.reader.last_event - first)

    def steps(self) -> Iterator[Step]:
        for item in self.reader.read(checkpoints=False):
            if isinstance(item, Gap):
                self.gaps.append(item)
            elif isinstance(item, Checkpoint):
                self._time = item.time
                self._resume(item.snapshot)
            else:
                self._time, self.last_event = item[0].time, item[-1].number
                self._command(item)
            while len(self._steps) > _LAG_STEPS or self._lag_bytes > _LAG_BYTES:
                yield from self._next_steps()
        while self._steps:
            yield from self._next_steps()

    def _next_steps(self) -> Iterator[Step]:
        """Only its admission says since when a request waited, so it is announced from behind."""
        step = self._steps.popleft()
        self._lag_bytes -= len(step.story.head) * (step.action == "admit")
        while self._expected and self._expected[0][0] < step.event:
            *_, rank, story = heapq.heappop(self._expected)
            yield Step(step.time, "expect", story, detail=rank)
        yield step

    def _command(self, events: list[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.Admitted):
                self._begin(event)
            elif isinstance(event, ev.Resized) and self.layout.arena:
                self._add("resize", _NOBODY, event.num_chunks * self.layout.arena.chunk_bytes)
            elif isinstance(event, ev.StoreEvent):
                self.has_store = True
            elif isinstance(event, ev.QuotaSet):
                self._call("set_quota", **asdict(event.quota))
            elif isinstance(event, ev.Forked) and (parent := self._stories.get(event.parent)):
                self._stories[event.sequence] = child = parent.fork(event.reason)
                self._add("fork", parent, detail=(child, *self._last_page(parent)))
            elif story := self._stories.get(event.sequence):
                self._follow(event, story)
        reasons = {event.reason for event in events if isinstance(event, _DROPPING)}
        if "clear" in reasons:
            self._call("clear")
        for prefix in self._drops.of(events, is_drop="drop" in reasons):
            media = self._media(prefix.media)
            tokens = memoryview(prefix.tokens).cast("i")
            self._call("release_subtree", tokens.tolist(), prefix.scope, media=media)

    def _begin(self, event: ev.Admitted) -> None:
        length, shift = len(event.tokens) // TOKEN_BYTES, self.layout.kv_lookahead
        is_request = event.reason == "request"
        num_keys = max(0, length - shift) if is_request else length
        story = self._story(event, Prefix(event.scope, event.tokens, event.media), num_keys)
        self._stories[event.sequence], story.num_reused = story, event.num_reused_tokens
        if is_request:
            story.is_counted = event.counted
            self.prompt_tokens += length * event.counted
            self.reused_tokens += event.num_reused_tokens * event.counted
            story.options = {
                "store": event.storing,
                "retention": self._retention(event),
                "max_reuse": num_keys
                if event.max_reuse is None
                else min(num_keys, event.max_reuse),
                "loaded_tokens": event.num_loaded_tokens,
                "boundaries": event.boundaries,
            }
            if self._with_queue and event.expected_after is not None:
                entry = event.expected_after, event.number, event.rank, story
                heapq.heappush(self._expected, entry)
        elif event.reason == "pin":
            story.options = {"duration": event.duration}
        self._add("admit", story, min(length, story.num_reused + 1))

    def _follow(self, event: ev.Event, story: Story) -> None:
        """Blocks are followed in the first group, and the others keep pace with it."""
        size, is_first = self._size, event.group == 0
        if isinstance(event, _NAMING):
            self.num_late += story.learn(event.start, event.tokens)
            end = event.start * size + len(event.tokens) // TOKEN_BYTES
            if event.reason == "schedule":
                story.num_scheduled = end
            self._reach("schedule" if event.reason == "schedule" else "commit", story, end)
        elif isinstance(event, ev.Allocated) and is_first:
            self._allocated(event, story)
        elif isinstance(event, ev.Finished):
            self._add("end", self._stories.pop(event.sequence), detail=event.reason)
        elif isinstance(event, ev.Checkpointed):
            self.num_late += story.learn(0, event.tokens)
            self._reach("commit", story, len(event.tokens) // TOKEN_BYTES)
            self.stops_at_checkpoints |= event.reason == "checkpoint"
        elif isinstance(event, ev.Copied) and is_first and event.reason != "partial":
            story.copy(event.start, event.num_tokens)
            if event.reason == "grow":
                self._add("write", story, event.start * size + event.num_tokens)
        elif isinstance(event, ev.Released):
            self._released(event, story)
        elif isinstance(event, ev.Written):
            self._reach("commit", story, story.num_scheduled)
        elif isinstance(event, ev.Bridged):
            self.num_late += story.learn(0, event.tokens)
        elif isinstance(event, ev.Rematched):
            self.reused_tokens += event.num_skipped_tokens * story.is_counted
            end = len(event.tokens) // TOKEN_BYTES
            self._add("truncate", story, end - event.num_skipped_tokens)
            self._add("commit", story, end - event.num_skipped_tokens)
            self._add("skip", story, end)
        elif isinstance(event, ev.SubtreeReleased) and event.reason == "retract":
            self._reach("retract", story, 0)

    def _allocated(self, event: ev.Allocated, story: Story) -> None:
        """The sequence has at least one token in its last block, or the rest of its prompt."""
        size, num_blocks = self._size, event.start + len(event.blocks)
        story.reach(num_blocks)
        length = (num_blocks - 1) * size + 1
        if story.kind == "dummy":
            self._reach("admit", story, len(event.blocks) * size, adding=True)
        else:
            length = story.prompt_length if length < story.prompt_length < length + size else length
            self._reach("admit" if event.reason == "request" else "grow", story, length)

    def _released(self, event: ev.Released, story: Story) -> None:
        size, window = self._size, self.layout.groups[event.group].window
        if event.reason == "truncate" and event.group == 0:
            story.cut(event.start)
            self._add("truncate", story, (event.start - 1) * size + 1)
        elif event.reason in ("window", "checkpoint") and window:
            end, span = event.start + len(event.blocks), -(-(window - 1) // size)
            self._reach("commit", story, (end + span) * size)

    def _last_page(self, story: Story) -> tuple[int, Page | None, int]:
        """A fork's length shows later, in how much the next copy of its last block takes."""
        page = story.pages[-1] if story.pages else None
        return (story.num_blocks - 1) * self._size, page, len(page.copies) if page else 0

    def _resume(self, snapshot: Snapshot) -> None:
        """After lost events: cache what the log's cache had. Those who were running are lost."""
        for story in self._stories.values():
            self._add("end", story, detail="release")
        self._stories.clear()
        self._drops = Drops(self.reader)
        for quota in snapshot.quotas:
            self._call("set_quota", **asdict(quota))
        cause = ev.Event(0, 0.0, "resume", None, "request", 0, Tier.DEVICE)
        for prefix in cached_prefixes(snapshot):
            length = len(prefix.tokens) // TOKEN_BYTES
            story = self._story(cause, prefix, length)
            self._add("admit", story, 1)
            self._add("commit", story, length)
            self._add("end", story, detail="release")
        for view, prefix in pinned_prefixes(snapshot):
            cause = ev.Event(0, 0.0, view.request, None, "pin", 0, Tier.DEVICE)
            self._stories[view.id] = story = self._story(cause, prefix, 0)
            self._add("admit", story)

    def _story(self, cause: ev.Event, prefix: Prefix, num_keys: int) -> Story:
        """Keys past `num_keys` stand for tokens that the request has yet to generate."""
        size, media = self._size, self._media(prefix.media)
        length = max([len(prefix.tokens) // TOKEN_BYTES, *(item.end for item in media)])
        known = prefix.tokens[: num_keys * TOKEN_BYTES] if num_keys else prefix.tokens
        head = known[: len(known) - len(known) % (size * TOKEN_BYTES)]
        pages = [Page(known[len(head) :])] if len(head) < len(known) else []
        self._lag_bytes += len(head)
        return Story(cause.request, cause.reason, prefix.scope, media, head, length, size, pages)

    def _media(self, media: tuple[Media, ...]) -> tuple[Media, ...]:
        """With `kv_lookahead` a log's items can overlap, which a prompt's may not."""
        if not self.layout.kv_lookahead:
            return media
        first = [item for item in media if not item.start]
        digest = blake2b(repr(first).encode(), digest_size=16).digest()
        items = [Media(0, item.end, digest) for item in first[-1:]] + list(media[len(first) :])
        apart = (Media(a.start, min(a.end, b.start), a.digest) for a, b in pairwise(items))
        return (*apart, *items[-1:])

    def _retention(self, event: ev.Admitted) -> Retention | None:
        if not event.retention:
            return None
        ranges = [
            PriorityRange(a.start * self._size, b.start * self._size, a.priority, a.duration)
            for a, b in pairwise(event.retention)
            if a.priority is not None
        ]
        last = event.retention[-1]
        return Retention(
            ranges=tuple(ranges), decode_priority=last.priority, decode_duration=last.duration
        )

    def _reach(self, action: Action, story: Story, count: int, *, adding: bool = False) -> None:
        """One call has many events, so a step that the last one repeats takes its place."""
        last = self._steps[-1] if self._steps else None
        if last and (last.action, last.story) == (action, story) and last.event == self.last_event:
            before = self._steps.pop().num_tokens
            count = count + before if adding else max(count, before)
        elif action == "admit":
            self._lag_bytes += len(story.head)
        self._add(action, story, count)

    def _call(self, name: str, *arguments: Any, **options: Any) -> None:
        self._add("call", _NOBODY, detail=methodcaller(name, *arguments, **options))

    def _add(self, action: Action, story: Story, num_tokens: int = 0, detail: Any = None) -> None:
        self._steps.append(Step(self._time, action, story, num_tokens, detail, self.last_event))
