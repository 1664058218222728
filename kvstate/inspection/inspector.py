"""`Inspector`: the questions, and the checks on their arguments."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from kvstate.arguments import Tokens, check_request_id, check_scope
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.file import Index, open_index
from kvstate.inspection.misses import Explanation
from kvstate.inspection.questions.events import Selection, kinds_named, select
from kvstate.inspection.questions.holders import Holdings, holdings
from kvstate.inspection.questions.live import Moment, watch
from kvstate.inspection.questions.summary import Summary, summarize
from kvstate.inspection.questions.timelines import BlockStep, RequestLife, block_life, request_life
from kvstate.inspection.questions.trees import Difference, Tree, difference, tree_of
from kvstate.inspection.questions.why import why_prompt, why_request
from kvstate.inspection.readable_log import warn_of_ending
from kvstate.inspection.report.page import check_destination, write_page
from kvstate.log import LogReader
from kvstate.model import Event, Media, ReuseScope
from kvstate.model.terms import check_count
from kvstate.state import LiveState

_LAST_NUMBER = (1 << 63) - 1
_MOST_PERIODS = 10_000
_MOST_SECONDS = 1_000_000


class Inspector:
    """Answers questions about a log, as the log was when it was opened. Use it on one thread.

    Args:
        log: A log file, the folder of a capped log, or a `LogReader`.
        index: Where to keep the index that the first question builds. By default it is beside
            the log.
        on_warning: Called once with each thing that limits the answers, such as a gap in the log.
            The attribute `warnings` lists them too.
        on_progress: Called while the index is built, with the share of the log that has been read.
        tokenizer: A transformers tokenizer. With one, answers quote the text where prompts differ.
    """

    def __init__(
        self,
        log: str | os.PathLike[str] | LogReader,
        *,
        index: str | os.PathLike[str] | None = None,
        on_warning: Callable[[str], None] | None = None,
        on_progress: Callable[[float], None] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.reader = log if isinstance(log, LogReader) else LogReader(log)
        self.warnings: list[str] = []
        self._index_path = None if index is None else Path(index)
        self._on_warning, self._on_progress = on_warning, on_progress
        self._opened: Index | None = None
        warn_of_ending(self.reader, self._warn)
        self._quoter = None if tokenizer is None else Quoter(tokenizer, self._warn)
        if self.reader.header.redacted:
            if tokenizer is not None:
                raise InvalidArgument(f"{self.reader.path} is redacted, so it has no text to show")
            self._warn(
                "the log is redacted: tokens and salts are pseudonyms, a prompt that was seen "
                "under another adapter or salt counts as new, and `differs` includes new text "
                "after a shared beginning"
            )

    @property
    def now(self) -> int:
        """The number of the log's last event, not counting those by which `close` emptied it."""
        return self._index.facts.now

    def events(
        self,
        *,
        kinds: Iterable[str] = (),
        request: str | int | None = None,
        block: int | None = None,
        group: int | None = None,
        scope: ReuseScope | None = None,
        start: int = 0,
        stop: int | None = None,
        follow: bool = False,
    ) -> Iterator[Event]:
        """Yield the events numbered `[start, stop)` that pass every filter.

        `kinds` are names such as `"Evicted"`. With `follow`, it goes on waiting for new events.
        """
        wanted = Selection(
            kinds=kinds_named(kinds),
            request=None if request is None else check_request_id(request),
            block=None if block is None else self._block(block, group),
            group=None if group is None else self._group(group),
            scope=None if scope is None else check_scope(scope),
            start=_number("start", start),
            stop=None if stop is None else _number("stop", stop),
        )
        return select(self.reader, wanted, self._warn, follow=follow)

    def tree(self, at: int | None = None) -> Tree:
        """Return the cached prefixes just after event `at`, which by default is `now`."""
        return tree_of(self._state_at(at), self._quoter)

    def diff(self, before: int, after: int | None = None) -> Difference:
        """Return what changed between two events, given by number. `after` defaults to `now`."""
        return difference(self._state_at(before), self._state_at(after))

    def block(self, block: int, *, group: int = 0) -> tuple[BlockStep, ...]:
        """Return every event that touched this block id, each with the block's phase after it."""
        group = self._group(group)
        return tuple(block_life(self.reader, self._block(block, group), group, self._warn))

    def request(self, request: str | int) -> RequestLife:
        """Return all that a request did, given its `request_id`. A pin's name works too."""
        return request_life(self._index, check_request_id(request), self._warn, self._quoter)

    def why(self, request: str | int, *, at: int | None = None) -> Explanation:
        """Give a cause for each prompt token that the request did not reuse.

        If it was admitted several times, this explains the last admission up to event `at`.
        """
        event = self.now if at is None else _number("at", at)
        return why_request(self._index, check_request_id(request), event, self._quoter)

    def why_prompt(
        self, tokens: Tokens, scope: ReuseScope | None = None, *, media: Iterable[Media] = ()
    ) -> Explanation:
        """Answer as `why` does, for a prompt that would arrive now. A redacted log cannot."""
        if self.reader.header.redacted:
            raise InvalidArgument(
                f"{self.reader.path} is redacted, so it has no tokens to compare a prompt with; "
                "ask about a request instead"
            )
        return why_prompt(self._index, tokens, scope, media, self._quoter)

    def holders(self, at: int | None = None) -> Holdings:
        """Return who holds blocks just after event `at`, which by default is `now`."""
        if at is not None and _number("at", at) > self.now:
            raise InvalidArgument(f"holders are known up to event {self.now}, not at {at}")
        return holdings(self._index, self._state_at(at))

    def summary(
        self, *, start: int = 0, stop: int | None = None, periods: int = 10, show_salts: bool = True
    ) -> Summary:
        """Add up the hits, misses and evictions of the events numbered `[start, stop)`.

        The range is also cut into `periods` parts with about equal numbers of requests. With
        `show_salts=False`, tenants are named only by their aliases.
        """
        first = _number("start", start)
        last = self.now if stop is None else min(self.now, _number("stop", stop) - 1)
        if first > last:
            raise InvalidArgument(f"the range has no events; the log's are 0 to {self.now}")
        count = check_count("periods", periods, 1, _MOST_PERIODS)
        return summarize(self._index, first, last, count, self._quoter, show_salts=show_salts)

    def watch(
        self, *, window: float = 60.0, interval: float = 1.0, show_salts: bool = True
    ) -> Iterator[Moment]:
        """Yield a view of the log's last `window` seconds, every `interval` seconds.

        It ends when the writer closes the log or dies.
        """
        for name, seconds in (("window", window), ("interval", interval)):
            if not 0 < seconds <= _MOST_SECONDS:
                raise InvalidArgument(f"{name} must be above 0 and at most {_MOST_SECONDS:,} s")
        return watch(self._index, window, interval, self._warn, self._quoter, show_salts)

    def write_report(self, path: str | os.PathLike[str], *, show_salts: bool = False) -> None:
        """Write the HTML report. It replaces an earlier report at `path`, but no other file."""
        check_destination(Path(path))
        write_page(self._index, Path(path), self.warnings, self._warn, self._quoter, show_salts)

    def close(self) -> None:
        if self._opened is not None:
            self._opened.database.close()
            self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _index(self) -> Index:
        if self._opened is None:
            first, last = self.reader.first_event, self.reader.last_event

            def progress(event: int) -> None:
                if self._on_progress is not None:
                    self._on_progress((event - first + 1) / max(1, last - first + 1))

            self._opened = open_index(self.reader, self._index_path, self._warn, progress)
            progress(last)
            for warning in self._opened.facts.warnings:
                self._warn(warning)
        if self._opened.facts.now < 0:
            raise UnreadableInput(f"{self.reader.path} has no event that can be read")
        return self._opened

    def _state_at(self, at: int | None) -> LiveState:
        event = self.now if at is None else _number("an event's number", at)
        if event > self.reader.last_event:
            raise InvalidArgument(
                f"there is no event {event}: {self.reader.path} ends with {self.reader.last_event}"
            )
        return self._index.state_at(event)

    def _group(self, group: int) -> int:
        return check_count("group", group, 0, len(self.reader.header.layout.groups) - 1)

    def _block(self, block: int, group: int | None) -> int:
        groups = self.reader.header.layout.groups
        groups = groups if group is None else (groups[self._group(group)],)
        return check_count("block", block, 0, max(g.num_blocks + g.host_blocks for g in groups) - 1)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            if self._on_warning is not None:
                self._on_warning(warning)


def _number(name: str, value: int) -> int:
    return check_count(name, value, 0, _LAST_NUMBER)
