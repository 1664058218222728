"""Conversations that do not say when they began.

One after the other, each would have the cache to itself, and the smallest pool would look enough.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import count

from kvstate.simulate.readers.reading import Reading
from kvstate.simulate.request import Request


def interleave(conversations: Iterable[Iterator[Request]], reading: Reading) -> Iterator[Request]:
    """A fixed number run at once. They begin in order, and each counts its times from 0."""
    waiting, tickets, latest_start = iter(conversations), count(), 0.0
    due: list[tuple[float, int, Request, float, Iterator[Request]]] = []

    def go_on(conversation: Iterator[Request], start: float) -> bool:
        if (request := next(conversation, None)) is not None:
            entry = start + request.arrival, next(tickets), request, start, conversation
            heapq.heappush(due, entry)
        return request is not None

    def begin_next() -> bool:
        return any(go_on(conversation, latest_start) for conversation in waiting)

    while len(due) < reading.conversations and begin_next():
        pass
    while due:
        arrival, _, request, start, conversation = heapq.heappop(due)
        yield request._replace(arrival=arrival)
        if not go_on(conversation, start):
            replied = arrival + request.output_length * reading.seconds_per_token
            latest_start = max(latest_start, replied)
            begin_next()
