"""Building an index: one pass over the log, which explains every request as it is admitted.

The pass can stop between two commands and go on later, in this process or in another.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import msgspec
import numpy as np
from msgspec import Struct

from kvstate.errors import UnreadableInput
from kvstate.inspection.index.bookmark import Bookmark, SequenceRow, idle_runs, restore_idle_runs
from kvstate.inspection.index.forks import Fork, ForkFinder, place_of
from kvstate.inspection.index.history import OFFERED, PASSED, ROOT, SEEN, GrowingHistory, Origin
from kvstate.inspection.index.hold_tracker import HoldTracker
from kvstate.inspection.index.miss_causes import Prompt, explain, servable_spans
from kvstate.inspection.index.occupancy import Counts, counts_of
from kvstate.inspection.index.pending_prompts import PendingPrompts
from kvstate.inspection.index.store_news import StoreNews
from kvstate.inspection.index.tree_tracker import TreeTracker
from kvstate.inspection.readable_log import impossible, readable
from kvstate.log import Checkpoint, Gap, LogReader, Replay, decode_snapshot, encode_snapshot
from kvstate.log.reading.replaying import IMPOSSIBLE
from kvstate.model import events as ev
from kvstate.model.quotas import Quota
from kvstate.model.terms import TOKEN_BYTES
from kvstate.state import LiveState

# Replay is weighed in bytes of tokens, and an event costs as much as this many. The index adds a
# checkpoint where the log's own are further apart than about a third of a second of it.
_EVENT_WEIGHT = 3 << 10
_LEAST_WEIGHT, _WEIGHT_RATIO = 128 << 20, 8
_MISS = "INSERT INTO misses VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Facts(Struct):
    """What the pass learned about the log as a whole."""

    now: int = -1  # the last event that could be read, short of those of `close`
    first_time: float = 0.0
    last_time: float = 0.0
    gaps: list[tuple[int, int]] = []
    warnings: list[str] = []
    pending_prompts: list[Prompt] = []  # those that running sequences may yet store
    cached: list[dict[int, int]] = []  # blocks by group and scope
    labels: dict[str, str] = {}  # by salt: the last that a quota gave it
    is_stuck: bool = False  # at an event that cannot happen


class Builder:
    """Goes on from where the database's last builder stopped, if it had one."""

    def __init__(self, database: sqlite3.Connection, reader: LogReader) -> None:
        self.facts = Facts()
        self._database, self._reader, self._layout = database, reader, reader.header.layout
        self._replay = Replay(reader)
        self._history = GrowingHistory(database)
        self._tree = TreeTracker(self._history, self._layout)
        self._holds = HoldTracker(database, self._tree, self._layout)
        self._sequences: dict[int, SequenceRow] = {}
        self._admissions: dict[int, int] = {}  # by running sequence; beams have none
        self._pending = PendingPrompts()
        self._store_news = StoreNews(database)
        self._occupancy: dict[int, Counts] = {}
        self._weight, self._next_weight = 0, _LEAST_WEIGHT
        if found := database.execute("SELECT json, msgpack FROM facts, bookmark").fetchone():
            self.facts = msgspec.json.decode(found[0], type=Facts)
            self._resume(msgspec.msgpack.decode(found[1], type=Bookmark))

    @property
    def state(self) -> LiveState:
        return self._replay.state

    def read(self, progress: Callable[[int], None]) -> None:
        """Take in what the reader has beyond `facts.now`, and leave the index ready for use."""
        facts, execute = self.facts, self._database.execute
        try:
            self._read(progress)
        except UnreadableInput as error:
            facts.warnings.append(str(error))
            facts.is_stuck = True
        facts.warnings = list(dict.fromkeys(facts.warnings))
        facts.pending_prompts = list(self._pending.by_sequence.values())
        facts.cached = list(map(dict, self._tree.cached))
        for sequence in self._sequences:
            self._save_sequence(sequence)
        self._history.save()
        execute("REPLACE INTO facts (rowid, json) VALUES (1, ?)", (msgspec.json.encode(facts),))

    def leave_bookmark(self) -> None:
        self._database.execute("DELETE FROM bookmark")
        if self.facts.now < 0 or self.facts.is_stuck:
            return
        bookmark = Bookmark(
            strands=[strands.tobytes() for strands in self._tree.strands],
            idle=idle_runs(self.state, self._tree.window_releases),
            sequences=self._sequences,
            admissions=self._admissions,
            pending=list(self._pending.by_sequence),
            occupancy=self._occupancy,
            store_news=self._store_news.saved(),
            weights=(self._weight, self._next_weight),
        )
        self._checkpoint()
        row = (msgspec.msgpack.encode(bookmark),)
        self._database.execute("INSERT INTO bookmark VALUES (?)", row)

    def _resume(self, bookmark: Bookmark) -> None:
        facts, last = self.facts, "FROM checkpoints WHERE event = ?"
        (payload,) = self._database.execute(f"SELECT snapshot {last}", (facts.now,)).fetchone()
        self._replay.restore(Checkpoint(decode_snapshot(payload), facts.last_time))
        self._tree.strands = [np.frombuffer(ids, np.int32).copy() for ids in bookmark.strands]
        self._tree.window_releases = restore_idle_runs(self.state, bookmark.idle)
        self._tree.cached = [Counter(counts) for counts in facts.cached]
        self._holds.catch_up(self.state)
        self._store_news.restore(bookmark.store_news)
        self._sequences, self._admissions = bookmark.sequences, bookmark.admissions
        for sequence, prompt in zip(bookmark.pending, facts.pending_prompts):
            self._pending.add(sequence, prompt)
        self._occupancy, (self._weight, self._next_weight) = bookmark.occupancy, bookmark.weights
        if self._weight:  # or each question to a growing log would add one
            self._database.execute(f"DELETE {last}", (facts.now,))

    def _read(self, progress: Callable[[int], None]) -> None:
        facts, log_checkpoints = self.facts, set(self._reader.checkpoints)
        for item in readable(self._reader, facts.warnings.append, facts.now + 1):
            if isinstance(item, Gap):
                facts.gaps.append((item.first_event, item.last_event))
            elif isinstance(item, Checkpoint):
                self._jump(item)
            elif item[0].reason == "close":
                break
            else:
                self._command(item)
                progress(facts.now)
                if facts.now in log_checkpoints:
                    self._weight = 0
                elif self._weight >= self._next_weight:
                    self._checkpoint()

    def _command(self, events: list[ev.Event]) -> None:
        for event in events:
            try:
                self._observe(event)
                tables = self._holds.affected_by(event, self._replay.state)
                self._replay.apply(event)
                self._holds.update(tables, self._replay.state)
            except IMPOSSIBLE as error:
                raise UnreadableInput(impossible(self._reader, event.number)) from error
            self._weight += _EVENT_WEIGHT + len(getattr(event, "tokens", b""))
        self._advance(event.number, event.time)

    def _observe(self, event: ev.Event) -> None:
        sequence = event.sequence or 0
        if row := self._sequences.get(sequence):
            row.last = event.number
        match event:
            case ev.Released():
                if event.reason in ("window", "checkpoint"):
                    self._tree.window_releases.add(event.number)
            case ev.Stored():
                self._tree.stored(event)
            case ev.Evicted() | ev.LeafFreed() | ev.SubtreeReleased():
                self._tree.removed(event, event.blocks, self._replay.state)
            case ev.Moved():
                self._tree.moved(event)
            case ev.Bridged():
                self._tree.bridged(event)
            case ev.Promoted():
                self._tree.renumbered(event.group, event.cached, event.blocks)
            case ev.Relocated():
                self._tree.renumbered(event.group, event.blocks, event.targets)
            case ev.Checkpointed():
                self._tree.checkpointed(event)
            case ev.Rematched() if sequence in self._admissions:
                end = len(event.tokens) // TOKEN_BYTES
                self._skipped(self._admissions[sequence], end - event.num_skipped_tokens, end)
            case ev.Admitted() | ev.Forked():
                self._began(sequence, event)
            case ev.StoreEvent():
                self._store_news.note(event)
            case ev.QuotaSet():
                self._note_labels([event.quota])
            case ev.Detached():
                self._pending.discard(sequence)
            case ev.Finished():
                self._end_sequence(sequence, event.number)

    def _note_labels(self, quotas: Iterable[Quota]) -> None:
        self.facts.labels |= {q.salt: q.label for q in quotas if q.salt and q.label}

    def _began(self, sequence: int, event: ev.Admitted | ev.Forked) -> None:
        number, time = event.number, event.time
        first = self.state.sequences[event.parent] if isinstance(event, ev.Forked) else event
        who = (event.request, event.reason, self._history.scope_id(first.scope))
        self._sequences[sequence] = SequenceRow(*who, number, number, time)
        if isinstance(event, ev.Forked):
            if event.reason == "fork" and event.parent in self._pending.by_sequence:
                self._pending.add(sequence, self._pending.by_sequence[event.parent])
        elif event.reason == "request":
            self._admissions[sequence], prompt = number, self._admitted(event)
            if event.storing:
                self._pending.add(sequence, prompt)

    def _admitted(self, event: ev.Admitted) -> Prompt:
        history, number, num_reused = self._history, event.number, event.num_reused_tokens
        scope, length = history.scope_id(event.scope), len(event.tokens) // TOKEN_BYTES
        num_keys = max(0, length - self._layout.kv_lookahead)  # the others are not known yet
        limit = min(num_keys, length - 1, length if event.max_reuse is None else event.max_reuse)
        if num_reused > limit:
            raise ValueError("it reuses more than it may")
        keys = event.tokens[: num_keys * TOKEN_BYTES]
        path = history.follow(keys, event.media)
        prompt = Prompt(number, event.request, scope, length, limit, event.media, path)
        finder = ForkFinder(history, keys, event.media, path, scope)
        prompt.fork = finder.find(limit, is_redacted=self._reader.header.redacted)
        num_matched = max(num_reused, min(event.num_matched_tokens, limit))
        rivals = self._pending.rivals_of(prompt, num_matched)
        for miss in explain(history, self._layout, prompt, num_reused, num_matched, rivals):
            other = None if miss.scope is None else history.scope_id(miss.scope)
            facts = (
                miss.event,
                miss.request,
                miss.group,
                miss.idle_seconds,
                other,
                miss.differs_at,
            )
            self._database.execute(_MISS, (number, miss.start, miss.end, miss.cause.value, *facts))
        self._store_news.explain(event)
        origin = Origin(number, event.request, scope)
        prompt.path = history.complete(path, keys, event.media, origin)
        strand = prompt.path[-1].strand if prompt.path else ROOT
        row = (number, event.time, event.request, scope, length, num_reused)
        terms = (event.counted, event.num_loaded_tokens, strand)
        query = "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._database.execute(query, row + terms)
        if prompt.path:
            self._mark_seen(prompt, num_reused)
            finder.leave_anchors(strand)
        if prompt.fork:
            self._save_fork(number, prompt.fork)
        return prompt

    def _save_fork(self, admission: int, fork: Fork) -> None:
        place = place_of(self._database, fork.landmarks, admission) if fork.num_matching else None
        row = (
            admission,
            fork.strand,
            fork.at + self._layout.kv_lookahead,
            fork.num_matching,
            place,
        )
        self._database.execute("INSERT INTO forks VALUES (?, ?, ?, ?, ?)", row)

    def _mark_seen(self, prompt: Prompt, num_reused: int) -> None:
        size, (strand, _, end) = self._layout.tokens_per_block, prompt.path[-1]
        parts = [(span, OFFERED) for span in servable_spans(prompt.media, size, num_reused, end)]
        for span, how in [*parts, ((num_reused, end), PASSED)] if prompt.media else parts:
            raise_to = partial(max, (how, prompt.event))
            for part in self._history.ending_in(strand, *span):
                self._history.paint(part, prompt.scope, SEEN, raise_to)

    def _skipped(self, admission: int, start: int, end: int) -> None:
        """Tokens that the admission missed are reused after all."""
        execute, span = self._database.execute, (admission, start, end)
        overlapping = "FROM misses WHERE admission = ? AND stop > ? AND start < ?"
        rows = execute(f"SELECT * {overlapping}", span).fetchall()
        execute(f"DELETE {overlapping}", span)
        for _, first, stop, *rest in rows:
            for part in ((first, start), (end, stop)):
                if part[0] < part[1]:
                    execute(_MISS, (admission, *part, *rest))
        gained = sum(min(stop, end) - max(first, start) for _, first, stop, *_ in rows)
        execute("UPDATE requests SET reused = reused + ? WHERE event = ?", (gained, admission))
        execute("INSERT INTO skips VALUES (?, ?, ?)", span)
        left = "SELECT total(stop - start) FROM misses WHERE admission = ?1 AND cause = 'differs'"
        execute(
            f"UPDATE forks SET matching = min(matching, ({left})) WHERE admission = ?1", span[:1]
        )

    def _jump(self, checkpoint: Checkpoint) -> None:
        snapshot, before = checkpoint.snapshot, self._replay.state
        number = snapshot.last_event
        self._replay.restore(checkpoint)
        self._tree.jump(before, snapshot)
        self._note_labels(snapshot.quotas)
        self._holds.catch_up(self.state)
        views = {view.id: view for view in snapshot.sequences}
        for sequence in self._sequences.keys() - views.keys():
            self._end_sequence(sequence, number)
        for sequence, view in views.items():
            who = (view.request, view.kind, self._history.scope_id(view.scope))
            self._sequences.setdefault(sequence, SequenceRow(*who, number, number, None))
            if not view.storing:
                self._pending.discard(sequence)
        self._occupancy.clear()
        self._advance(number, checkpoint.time)
        self._weight = 0

    def _advance(self, number: int, time: float) -> None:
        facts = self.facts
        if facts.now < 0:
            facts.first_time = time
        facts.now, facts.last_time = number, time
        for index, counts in counts_of(self._replay.state).items():
            if counts != self._occupancy.get(index):
                self._occupancy[index] = counts
                row = (number, index, time, *counts)
                self._database.execute("INSERT INTO occupancy VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _checkpoint(self) -> None:
        payload = encode_snapshot(self._replay.snapshot())
        row = (self.facts.now, payload)
        self._database.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", row)
        self._weight, self._next_weight = 0, max(_LEAST_WEIGHT, _WEIGHT_RATIO * len(payload))

    def _end_sequence(self, sequence: int, number: int) -> None:
        self._sequences[sequence].ended = number
        self._save_sequence(sequence)
        del self._sequences[sequence]
        self._pending.discard(sequence)
        self._admissions.pop(sequence, None)

    def _save_sequence(self, sequence: int) -> None:
        row = (sequence, *msgspec.structs.astuple(self._sequences[sequence]))
        self._database.execute("REPLACE INTO sequences VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
