"""Building an index: one pass over the log, which explains every request as it is admitted."""

import sqlite3
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from kvstate.errors import UnreadableInput
from kvstate.inspection.index.history import OFFERED, PASSED, SEEN, GrowingHistory, Origin
from kvstate.inspection.index.miss_causes import Prompt, explain, servable_spans
from kvstate.inspection.index.occupancy import Counts, counts_of
from kvstate.inspection.index.pending_prompts import PendingPrompts
from kvstate.inspection.index.schema import SCHEMA
from kvstate.inspection.index.store_news import StoreNews
from kvstate.inspection.index.tree_tracker import TreeTracker
from kvstate.inspection.readable_log import impossible, readable
from kvstate.log import Checkpoint, Gap, LogReader, Replay, encode_snapshot
from kvstate.log.reading.replaying import IMPOSSIBLE
from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES

# Replay is weighed in bytes of tokens, and an event costs as much as this many. The index adds a
# checkpoint where the log's own are further apart than about a third of a second of it.
_EVENT_WEIGHT = 3 << 10
_LEAST_WEIGHT, _WEIGHT_RATIO = 128 << 20, 8
_MISS = "INSERT INTO misses VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Facts(Struct):
    """What the pass learned about the log as a whole."""

    key: str  # identifies the log as it was
    now: int = -1  # the last event that could be read, short of those of `close`
    first_time: float = 0.0
    last_time: float = 0.0
    gaps: list[tuple[int, int]] = []
    warnings: list[str] = []
    pending_prompts: list[Prompt] = []  # those that running sequences may yet store


class _SequenceRow(Struct):
    request: str | None
    kind: str
    first: int
    last: int
    began: float | None
    ended: int | None = None


def build(
    database: sqlite3.Connection, reader: LogReader, key: str, progress: Callable[[int], None]
) -> None:
    database.executescript(SCHEMA)
    builder = _Builder(database, reader, Facts(key))
    try:
        builder.read(progress)
    except UnreadableInput as error:
        builder.facts.warnings.append(str(error))
    builder.finish()
    database.commit()


class _Builder:
    def __init__(self, database: sqlite3.Connection, reader: LogReader, facts: Facts) -> None:
        self.facts = facts
        self._database, self._reader, self._layout = database, reader, reader.header.layout
        self._replay = Replay(reader)
        self._history = GrowingHistory(database)
        self._tree = TreeTracker(self._history, self._layout)
        self._sequences: dict[int, _SequenceRow] = {}
        self._admissions: dict[int, int] = {}  # by running sequence; beams have none
        self._pending = PendingPrompts()
        self._store_news = StoreNews(database)
        self._occupancy: dict[int, Counts] = {}
        self._weight, self._next_weight = 0, _LEAST_WEIGHT

    def read(self, progress: Callable[[int], None]) -> None:
        facts, log_checkpoints = self.facts, set(self._reader.checkpoints)
        for item in readable(self._reader, facts.warnings.append):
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
        if facts.now >= 0:
            self._checkpoint()

    def finish(self) -> None:
        self.facts.pending_prompts = list(self._pending.by_sequence.values())
        for sequence in list(self._sequences):
            self._save_sequence(sequence)
        self._history.save()
        self._database.execute("INSERT INTO facts VALUES (?)", (msgspec.json.encode(self.facts),))

    def _command(self, events: list[ev.Event]) -> None:
        for event in events:
            try:
                self._observe(event)
                self._replay.apply(event)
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
            case ev.Detached():
                self._pending.discard(sequence)
            case ev.Finished():
                self._sequences[sequence].ended = event.number
                self._save_sequence(sequence)

    def _began(self, sequence: int, event: ev.Admitted | ev.Forked) -> None:
        number, time = event.number, event.time
        self._sequences[sequence] = _SequenceRow(event.request, event.reason, number, number, time)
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
        row = (number, event.time, event.request, scope, length, num_reused)
        terms = (event.counted, event.num_loaded_tokens)
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row + terms)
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
        if prompt.path:
            self._mark_seen(prompt, num_reused)
        return prompt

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

    def _jump(self, checkpoint: Checkpoint) -> None:
        snapshot, before = checkpoint.snapshot, self._replay.state
        number = snapshot.last_event
        self._replay.restore(checkpoint)
        self._tree.jump(before, snapshot)
        views = {view.id: view for view in snapshot.sequences}
        for sequence in self._sequences.keys() - views.keys():
            self._sequences[sequence].ended = number
            self._save_sequence(sequence)
        for sequence, view in views.items():
            row = _SequenceRow(view.request, view.kind, number, number, None)
            self._sequences.setdefault(sequence, row)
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

    def _save_sequence(self, sequence: int) -> None:
        self._pending.discard(sequence)
        self._admissions.pop(sequence, None)
        row = (sequence, *msgspec.structs.astuple(self._sequences.pop(sequence)))
        self._database.execute("REPLACE INTO sequences VALUES (?, ?, ?, ?, ?, ?, ?)", row)
