"""The numbered streams of a capture: where they begin, skip, repeat and start again."""

from typing import Final

from kvstate.audit.ledger import Dialect, Ledger, Place, Subject, require_room

MAX_STREAMS: Final = 4096
_REMEMBERED: Final = 10_000  # messages; what vLLM's replay buffer holds by default


class Stream:
    """One rank of one worker."""

    def __init__(self, topic: str, rank: int, ledger: Ledger) -> None:
        self.topic, self.rank, self.ledger = topic, rank, ledger
        self.num_events = self.num_gaps = self.num_missing = 0
        self.num_restarts = self.num_repeats = 0
        self.starts_mid_stream = False
        self._last: int | None = None
        self._hole = range(0)  # the latest gap
        self._is_straggler = False
        self._digests: dict[int, int] = {}

    def begin(self, number: int, digest: int, place: Place, *, clears: bool = False) -> bool:
        """Account for a message's number. False if it is a copy, which must be skipped."""
        last, slot, digest = self._last, number % _REMEMBERED, hash((number, digest))
        self.ledger.place = place
        if self._digests.get(slot) == digest and (number or not last):
            self.num_repeats += 1
            return False
        if last is None:
            if number and not clears:
                self.start_late(number)
        elif number > last + 1:
            self._hole = range(last + 1, number)
            self.skip(last + 1, number - 1)
        elif number in self._hole:
            self._is_straggler = True
            self.ledger.note(Subject("out_of_order"), detail=f"{number} follows {last}")
        elif number <= last:
            self._restart(number, last)
        self._digests[slot] = digest
        if not self._is_straggler:
            self._last = number
        return True

    def end(self, *, settle: bool = True) -> None:
        if self._is_straggler:  # later messages may already have undone it
            self.ledger.lose_track()
            self._is_straggler = False
        if settle:
            self.ledger.settle()

    def start_late(self, number: int) -> None:
        self.starts_mid_stream = True
        self.ledger.note(Subject("late_start"), detail=str(number))
        self.ledger.lose_track()

    def skip(self, first: int, last: int) -> None:
        self.num_gaps += 1
        self.num_missing += last - first + 1
        self.ledger.note(Subject("gap"), detail=f"{first} to {last}" if first < last else str(last))
        self.ledger.lose_track()

    def _restart(self, number: int, last: int) -> None:
        self.num_restarts += 1
        self._hole, self._digests = range(0), {}
        self.ledger.note(Subject("restart"), detail=f"{number} follows {last}")
        self.ledger.restart()
        if number:
            self.skip(0, number - 1)


class Streams:
    def __init__(self, dialect: Dialect, capacity: int | None) -> None:
        self.by_name: dict[tuple[str, int], Stream] = {}
        self.num_events = 0
        self._dialect, self._capacity = dialect, capacity

    def get(self, topic: str, rank: int) -> Stream:
        if (topic, rank) not in self.by_name:
            require_room(self.by_name, MAX_STREAMS, "ranks and topics")
            self.by_name[topic, rank] = Stream(topic, rank, Ledger(self._dialect, self._capacity))
        return self.by_name[topic, rank]

    def count(self, stream: Stream, num_events: int = 1) -> None:
        self.num_events += num_events
        stream.num_events += num_events
