"""A publisher's two sockets. No call here waits for a subscriber."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from time import monotonic
from typing import Final

import zmq

from kvstate.router.publish.batches import MAX_BATCHES_AT_ONCE, Numbered
from kvstate.router.wire.sockets import END_OF_REPLAY, MAX_TOPIC_BYTES, NUMBER_BYTES, attach

QUEUED_BATCHES: Final = 4 * MAX_BATCHES_AT_ONCE  # for each subscriber; it misses any more
MAX_REPLAYS: Final = 8  # being sent at once; other requests wait
STUCK_SECONDS: Final = 10.0  # a replay that is not read for so long gives way to them
_MAX_WAITING_REQUESTS: Final = 10_000
_READS_PER_TURN: Final = 100
_SENDS_PER_TURN: Final = 1000
_LINGER_MS: Final = 1000


class _Replay:
    def __init__(self, peer: bytes, topic: bytes, batches: Iterator[Numbered]) -> None:
        self.peer = peer
        self.moved_at = monotonic()
        replies = ([peer, b"", topic, n.to_bytes(NUMBER_BYTES), data] for n, data in batches)
        self.later = chain(replies, [[peer, b"", b"", END_OF_REPLAY, b""]])
        self.frames: list[bytes] | None = next(self.later)


class Endpoints:
    def __init__(
        self, endpoint: str, replay_endpoint: str | None, topic: bytes, *, bind: bool
    ) -> None:
        self._topic = topic
        self._replays: deque[_Replay] = deque()
        self._requests: deque[tuple[bytes, int]] = deque(maxlen=_MAX_WAITING_REQUESTS)
        self._context = zmq.Context()
        self._context.set(zmq.BLOCKY, False)
        self._poller = zmq.Poller()
        try:
            self._live = self._socket(zmq.XPUB)
            self._live.set(zmq.XPUB_VERBOSE, True)  # tell of every subscriber, not only the first
            self.endpoint = attach(self._live, endpoint, bind=bind)
            self._router = self._socket(zmq.ROUTER)
            self._router.set(zmq.ROUTER_MANDATORY, True)  # Dynamo waits for ever for a lost end
            self.replay_endpoint = replay_endpoint and attach(
                self._router, replay_endpoint, bind=True
            )
        except BaseException:
            self._context.destroy(linger=0)
            raise

    @property
    def is_replaying(self) -> bool:
        return bool(self._replays or self._requests)

    def wait(self, alarm: int, seconds: float) -> bool:
        """Sleep until a subscriber speaks. Returns whether the file `alarm` is readable."""
        self._poller.register(alarm, zmq.POLLIN)
        return alarm in dict(self._poller.poll(max(0, int(seconds * 1000) + 1)))

    def publish(self, batches: Iterable[Numbered]) -> None:
        for number, payload in batches:
            self._live.send_multipart([self._topic, number.to_bytes(NUMBER_BYTES), payload])

    def count_joins(self) -> int:
        notes = [frames[0] for frames in self._read(self._live)]
        return sum(note[:1] == b"\1" and self._topic.startswith(note[1:]) for note in notes)

    def serve_replays(self, answer: Callable[[int], Iterator[Numbered]]) -> int:
        """Go on with the replays, and begin new ones from `answer(first)`. Returns how many."""
        self._requests.extend(
            (frames[0], int.from_bytes(frames[2]))
            for frames in self._read(self._router)
            if len(frames) == 3 and len(frames[2]) == NUMBER_BYTES
        )
        begun = 0
        while self._requests and len(self._replays) < MAX_REPLAYS:
            peer, first = self._requests.popleft()
            self._replays.append(_Replay(peer, self._topic, answer(first)))
            begun += 1
        waiting: set[bytes] = set()  # one peer's answers must not interleave
        for replay in list(self._replays):
            is_over = replay.peer not in waiting and self._send_some(replay)
            if is_over or (self._requests and monotonic() - replay.moved_at > STUCK_SECONDS):
                self._replays.remove(replay)
            else:
                waiting.add(replay.peer)
        return begun

    def close(self) -> None:
        self._router.close(linger=0)
        self._live.close(linger=_LINGER_MS)
        self._context.term()

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.set(zmq.SNDHWM, QUEUED_BATCHES)
        socket.set(zmq.MAXMSGSIZE, 4 * MAX_TOPIC_BYTES)  # subscribers have little to say
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _read(self, socket: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
        for _ in range(_READS_PER_TURN):
            try:
                yield socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return

    def _send_some(self, replay: _Replay) -> bool:
        """Returns whether the replay is over."""
        for _ in range(_SENDS_PER_TURN):
            if replay.frames is None:
                return True
            try:
                self._router.send_multipart(replay.frames, zmq.NOBLOCK)
            except zmq.Again:
                return False
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                return True
            replay.frames, replay.moved_at = next(replay.later, None), monotonic()
        return False
