"""Rank 0's side and the other ranks' side of one cache.

Rank 0 gathers its manager's events, and sends them with the next step. A follower applies them
after its last step's writes and before the new one's, which is the order that rank 0's pool saw.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, Self

import msgspec
import torch.distributed as dist

from kvstate.errors import CacheClosed, ConfigError, InvalidArgument, KVStateError
from kvstate.gpu import Batch, BatchTables, BlockPool, OutOfStep
from kvstate.gpu.tables.batch import check_batch
from kvstate.log import decode_events, encode_events
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Event
from kvstate.parallel.channel import Channel, Greeting, Message, Move
from kvstate.parallel.replica import Replica
from kvstate.parallel.whole import WholePool, form_of, heads_of_model, take_part

_WAIT_AFTER_ERROR = timedelta(seconds=5)


class Step(NamedTuple):
    """One step, as a `Follower` gives it. `payload` is what rank 0 gave to `send`."""

    batch: Batch  # equal to rank 0's, on this rank's device
    payload: Any


class _Relay:
    """The leader's sink. Closing it sends the last message."""

    def __init__(self, cache: KVCacheManager, channel: Channel) -> None:
        self.is_closed = False
        self.whole_pool: WholePool | None = None  # `kvstate.transfer` looks for it here
        self._layout = cache.layout
        self._channel = channel
        self._events: list[Event] = []
        self._last_event = self._num_sent = 0

    def __call__(self, events: Sequence[Event]) -> None:
        self._events += events
        self._last_event = events[-1].number

    def send(self, timeout: timedelta | None = None, **step: Any) -> None:
        events = encode_events(self._events, self._layout)
        try:
            data = msgspec.msgpack.encode(Message(self._num_sent, events, self._last_event, **step))
            msgspec.msgpack.decode(data)  # here, a payload that no follower could read stops none
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidArgument(
                f"the payload must be plain data, such as lists: {error}"
            ) from None
        self._events, self._num_sent = [], self._num_sent + 1
        self._channel.send(data, timeout)

    def close(self) -> None:
        self.is_closed = True
        if sys.exception() is None:
            self.send(is_last=True)
            return
        # If rank 0 failed within a step, the others wait in the model's collectives and not here.
        with suppress(RuntimeError):
            self.send(_WAIT_AFTER_ERROR, is_last=True)


class Leader:
    """Sends rank 0's steps to the other ranks. Closing the cache ends the followers' loops."""

    def __init__(
        self,
        cache: KVCacheManager,
        tables: BatchTables,
        *,
        group: dist.ProcessGroup | None = None,
        num_kv_heads: int | None = None,
    ) -> None:
        """Make it before the cache's first command, while each other rank makes a `Follower`.

        `group` is their process group. If there are more ranks than KV heads, give the model's
        `num_kv_heads`, so that each head is saved only once.
        """
        if not (isinstance(cache, KVCacheManager) and isinstance(tables, BatchTables)):
            raise InvalidArgument("a leader needs a KVCacheManager and its BatchTables")
        channel = Channel(group, tables.device)
        if channel.rank:
            raise ConfigError(f"the leader is rank 0; make a Follower on rank {channel.rank}")
        limits = tables.max_sequences, tables.max_tokens, tables.max_length, tables.ragged
        pool, num_heads, problem = cache.pool, 0, None
        channel.send(msgspec.msgpack.encode(Greeting(cache.layout, *limits, form_of(pool))))
        try:
            if cache.stats().events > 1 or cache._stores:
                raise ConfigError("the followers would lack this cache's KV; make the leader first")
            if isinstance(pool, BlockPool):
                num_heads = heads_of_model(pool, channel.size, num_kv_heads)
        except KVStateError as error:
            problem = error
        channel.agree(problem)
        self._relay = relay = _Relay(cache, channel)
        cache.subscribe(relay)
        are_alike = channel.holds_for_all(True)
        if isinstance(pool, BlockPool):
            pool.is_shard = channel.size > 1
            if pool.is_shard and are_alike:
                relay.whole_pool = WholePool(pool, channel, num_heads, self._ask)

    def send(self, batch: Batch, payload: Any = None) -> None:
        """Start the step on every follower. `payload` is plain data, such as the new tokens."""
        self._require_open()
        check_batch(batch)
        self._relay.send(
            sequences=[sequence.id for sequence in batch.sequences],
            lengths=[sequence.num_tokens for sequence in batch.sequences],
            starts=batch.starts.tolist(),
            write_starts=batch.write_starts.tolist(),
            ends=batch.ends.tolist(),
            padded_to=(batch.num_sequences, batch.num_tokens),
            payload=payload,
        )

    def flush(self) -> None:
        """Between steps, send the events so far. After a resize, idle followers then resize too."""
        self._require_open()
        self._relay.send()

    def _ask(self, move: Move) -> None:
        self._require_open()
        self._relay.send(move=move)

    def _require_open(self) -> None:
        if self._relay.is_closed:
            raise CacheClosed("the cache is closed, and its followers have stopped")


class Follower:
    """Runs on each other rank. Iterating gives rank 0's steps, with their copies already made."""

    def __init__(self, pool: BlockPool, *, group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(pool, BlockPool):
            raise InvalidArgument(f"a follower needs a BlockPool, not {type(pool).__name__}")
        self._channel = channel = Channel(group, pool.device)
        if not channel.rank:
            raise ConfigError("rank 0 decides; make a Leader on it")
        limits = msgspec.structs.asdict(msgspec.msgpack.decode(channel.receive(), type=Greeting))
        problem, form = None, limits.pop("form")
        try:
            self._replica = Replica(limits.pop("layout"), pool)
            self._tables = BatchTables(self._replica, **limits)
        except KVStateError as error:
            problem = error
        channel.agree(problem)
        channel.holds_for_all(form == form_of(pool))
        self._replica.start()
        self._num_received = 0
        self._end: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        """Wait for the next step. After `OutOfStep`, this rank takes no more."""
        while self._end is None:
            message = msgspec.msgpack.decode(self._channel.receive(), type=Message)
            try:
                self._follow(message)
            except OutOfStep as error:
                self._end = OutOfStep(f"rank {self._channel.rank} stops: {error}")
            else:
                if message.sequences is not None:
                    return self._step(message)
                if message.move is not None:
                    take_part(self._replica.pool, self._channel, message.move)
                if message.is_last:
                    self._replica.pool.detach()
                    self._end = StopIteration()
        raise self._end

    def _follow(self, message: Message) -> None:
        replica = self._replica
        replica.apply(decode_events(message.events, replica.layout))
        if replica.pool.last_event != message.last_event:
            raise OutOfStep(
                f"it has events up to {replica.pool.last_event}, and rank 0 up to "
                f"{message.last_event}; restart the cache"
            )
        if message.number != self._num_received:  # a step can write KV without any event
            raise OutOfStep(
                f"it expected step {self._num_received} and got {message.number}; restart the cache"
            )
        self._num_received += 1

    def _step(self, message: Message) -> Step:
        members = list(map(self._replica.member, message.sequences or ()))
        for member, length, count in zip(members, message.lengths, message.write_starts):
            member.num_tokens = length
            member.num_committed_tokens = member.num_reused_tokens = count  # as rank 0 decided
        batch = self._tables.update(members, starts=message.starts, ends=message.ends)
        return Step(batch.padded(*message.padded_to), message.payload)
