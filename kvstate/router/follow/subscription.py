"""Following publishers: each one's messages in order, with gaps filled from its replay socket."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Final

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvstate.errors import ConfigError, UnreadableInput
from kvstate.router.wire.decoding import AllBlocksCleared, WireEvent, decode_batch
from kvstate.router.wire.sockets import (
    END_OF_REPLAY,
    NUMBER_BYTES,
    Message,
    attach,
    check_endpoint,
    check_topic,
)

if TYPE_CHECKING:
    from kvstate.router.wire.sockets import Context, Socket

REPLAY_TIMEOUT_SECONDS: Final = 5.0  # of silence
_READS_PER_TURN: Final = 1000
_MAX_WAIT_SECONDS: Final = 0.25
# A subscriber never writes, so without probes it would never learn that a host has vanished.
_KEEPALIVE: Final = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.TCP_KEEPALIVE_CNT: 5,
}
_serial_numbers = count()


class Subscriptions:
    """They share one ZMQ context, since each context costs two threads and five files."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._open: list[Subscription] = []
        self._context: Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._context.setsockopt(zmq.LINGER, 0)

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise ConfigError("a forked process cannot use its parent's sockets; make a new Mirror")

    def add(self, endpoint: str, replay_endpoint: str | None, topic: str) -> "Subscription":
        self.require_own_process()
        try:
            self._open.append(Subscription(self._context, endpoint, replay_endpoint, topic))
        except zmq.ZMQError as error:
            raise ConfigError(f"cannot follow {endpoint}: {error}") from None
        return self._open[-1]

    def remove(self, subscription: "Subscription") -> None:
        self.require_own_process()
        self._open.remove(subscription)
        subscription.close()

    def wait(self, seconds: float) -> None:
        """Sleep until one of them may have something, and never so long as to miss a timeout."""
        poller = zmq.Poller()
        for subscription in self._open:
            for socket in subscription.sockets:
                poller.register(socket, zmq.POLLIN)
        poller.poll(int(max(0, min(seconds, _MAX_WAIT_SECONDS)) * 1000) + 1)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        while self._open:
            self._open.pop().close()
        self._context.term()


class Subscription:
    """A gap that cannot be filled, or a restart, shows in the numbers of the messages."""

    def __init__(
        self, context: "Context", endpoint: str, replay_endpoint: str | None, topic: str
    ) -> None:
        endpoint, prefix = check_endpoint("endpoint", endpoint, bind=False), check_topic(topic)
        if replay_endpoint is not None:
            replay_endpoint = check_endpoint("replay_endpoint", replay_endpoint, bind=False)
        self.has_connected = False
        self.is_cut_off = False  # the connection broke, and nothing has come over a new one
        self.replay_failed = False
        self.num_malformed = 0  # messages without the protocol's three frames
        self._connected = False
        self._has_unread = False
        self._replay_endpoint = replay_endpoint
        self._next: int | None = None  # the number after the last that was passed on
        self._last_live = -1
        self._last_payload = b""  # of the last that was passed on
        self._may_have_restarted = False
        self._held: Message | None = None  # the live message that showed a gap
        self._dealer: Socket | None = None  # one for each replay, so that no late answer strays in
        self._replay_deadline = 0.0
        self._context = context
        with ExitStack() as stack:
            self._live = stack.enter_context(context.socket(zmq.SUB))
            self._live.subscribe(prefix)
            for option, value in _KEEPALIVE.items():
                self._live.set(option, value)
            self._monitor = stack.enter_context(context.socket(zmq.PAIR))
            self._monitor.set(zmq.RCVHWM, 0)  # a full monitor would block ZMQ's thread
            address = f"inproc://monitor-{next(_serial_numbers)}"
            self._live.monitor(address, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            stack.callback(self._live.disable_monitor)  # and so would one that is closed
            self._monitor.connect(address)
            attach(self._live, endpoint, bind=False)
            self._cleanup = stack.pop_all()

    @property
    def is_catching_up(self) -> bool:
        return self._has_unread or self._dealer is not None

    @property
    def sockets(self) -> list["Socket"]:
        return [self._monitor, self._live if self._dealer is None else self._dealer]

    def receive(self) -> Iterator[Message]:
        """The messages that have arrived, up to a limit. Never waits."""
        self._has_unread = False
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.has_connected |= self._connected
            self.is_cut_off |= self.has_connected and not self._connected
            self._may_have_restarted |= self.is_cut_off
        for _ in range(_READS_PER_TURN):
            try:
                message = self._read_live() if self._dealer is None else self._read_replay()
            except zmq.Again:
                if self._dealer is None or monotonic() < self._replay_deadline:
                    return
                self.replay_failed = True
                message = self._end_replay()
            if message is not None and (self._next is None or message.number >= self._next):
                self._next, self._last_payload = message.number + 1, message.payload
                yield message
        self._has_unread = True

    def rewind(self) -> None:
        """Ask for the stream from its start when the next live message comes."""
        self._next, self.replay_failed = None, False

    def close(self) -> None:
        if self._dealer is not None:
            self._dealer.close()
        self._cleanup.close()

    def _read_live(self) -> Message | None:
        frames = self._live.recv_multipart(zmq.NOBLOCK)
        if len(frames) != 3 or len(frames[1]) != NUMBER_BYTES:
            self.num_malformed += 1
            return None
        message = Message(frames[0], int.from_bytes(frames[1]), frames[2])
        self.is_cut_off &= not self._connected
        if message.number <= self._last_live:  # the publisher restarted
            self._next = None
        self._last_live, wanted = message.number, self._next or 0
        if self._may_have_restarted and wanted:
            wanted -= 1  # a new process may have passed our number; its batch there would differ
        self._may_have_restarted = self.is_cut_off
        if self._replay_endpoint is None or message.number <= wanted or _clears(message.payload):
            return message
        self._held = message
        self._ask_from(wanted)
        return None

    def _ask_from(self, first: int) -> None:
        assert self._replay_endpoint is not None
        if self._dealer is not None:
            self._dealer.close()
        self._dealer = self._context.socket(zmq.DEALER)
        attach(self._dealer, self._replay_endpoint, bind=False)
        self._dealer.send_multipart([b"", first.to_bytes(NUMBER_BYTES)])
        self._replay_deadline = monotonic() + REPLAY_TIMEOUT_SECONDS

    def _read_replay(self) -> Message | None:
        assert self._dealer is not None
        assert self._held is not None
        frames = self._dealer.recv_multipart(zmq.NOBLOCK)
        self._replay_deadline = monotonic() + REPLAY_TIMEOUT_SECONDS
        if len(frames) not in (3, 4) or len(frames[-2]) != NUMBER_BYTES:
            self.num_malformed += 1
            return None
        if frames[-2] == END_OF_REPLAY:
            self.replay_failed = False
            return self._end_replay()
        topic = frames[1] if len(frames) == 4 else self._held.topic  # older engines send none
        message = Message(topic, int.from_bytes(frames[-2]), frames[-1])
        if message.number + 1 == self._next and self._is_from_another_process(message.payload):
            self._next = None
            self._ask_from(0)
            return None
        return message

    def _is_from_another_process(self, payload: bytes) -> bool:
        """kvstate replays an empty batch or a clear in place of one that it no longer has."""
        return payload != self._last_payload and bool(_events(payload)) and not _clears(payload)

    def _end_replay(self) -> Message | None:
        assert self._dealer is not None
        self._dealer.close()
        held, self._held, self._dealer = self._held, None, None
        return held


def _clears(payload: bytes) -> bool:
    """Whether the batch makes all before it needless."""
    return AllBlocksCleared() in _events(payload)


def _events(payload: bytes) -> list[WireEvent]:
    try:
        return decode_batch(payload).events
    except UnreadableInput:
        return []
