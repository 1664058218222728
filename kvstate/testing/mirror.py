"""What a router that counts references believes, from the manager's events alone.

This is not `kvstate.router.Mirror`, whose job is the opposite: that one bears with whatever real
engines send, such as repeated stores and parents that it never saw, and knows a prefix only by a
64-bit key. A test must fail on those events, take any hashable value as a hash, and keep the tokens
themselves, to compare them with what was committed and to name them in the fault.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator
from itertools import takewhile

from kvstate.errors import InvalidArgument
from kvstate.router.wire import decoding
from kvstate.testing.adapter import Cleared, Removed, Stored, StreamEvent
from kvstate.testing.faults import ManagerFault
from kvstate.testing.prefix import Prefix


class StrictMirror:
    def __init__(self, tokens_per_block: int) -> None:
        self.blocks: dict[Hashable, Prefix] = {}  # by hash
        self._copies: Counter[Hashable] = Counter()
        self._size = tokens_per_block

    def follow(self, events: Iterable[StreamEvent], computed: Container[Prefix]) -> int:
        """Returns how many blocks were removed."""
        num_removed = 0
        for event in events:
            if isinstance(event, Stored):
                self._store(event, computed)
            elif isinstance(event, Removed):
                self._remove(event)
                num_removed += len(event.hashes)
            elif isinstance(event, Cleared):
                self.blocks.clear()
                self._copies.clear()
            else:
                raise InvalidArgument(
                    f"drain must give Stored, Removed or Cleared, or bytes, not {event!r:.80}"
                )
        return num_removed

    def num_hits(self, prompt: Prefix) -> int:
        """In full blocks."""
        live = set(self.blocks.values())
        return len(list(takewhile(live.__contains__, prompt.full_blocks(self._size))))

    def _store(self, event: Stored, computed: Container[Prefix]) -> None:
        size, tokens = self._size, list(map(int, event.tokens))
        if len(event.hashes) != -(-len(tokens) // size):
            raise _drift(f"{len(event.hashes)} hashes are announced for the tokens {tokens}")
        if event.parent is not None and event.parent not in self.blocks:
            raise _drift(f"{tokens} is announced under {event.parent!r}, which is not live")
        prefix = Prefix(event.salt, ()) if event.parent is None else self.blocks[event.parent]
        for index, name in enumerate(event.hashes):
            prefix = prefix.plus(*tokens[index * size : (index + 1) * size])
            if prefix not in computed:
                raise _drift(f"{prefix} is announced, but no request has committed it")
            if self.blocks.setdefault(name, prefix) != prefix:
                raise _drift(f"the hash of {self.blocks[name]} is announced for {prefix} too")
            self._copies[name] += 1

    def _remove(self, event: Removed) -> None:
        for name in event.hashes:
            if name not in self.blocks:
                raise _drift(f"the removal of {name!r} is announced, but that block is not live")
            self._copies[name] -= 1
            if not self._copies[name]:
                del self._copies[name], self.blocks[name]


def from_wire(payload: bytes) -> Iterator[StreamEvent]:
    for event in decoding.decode_batch(payload).events:
        if isinstance(event, decoding.UnknownEvent):
            raise _drift(f"routers drop a batch that has an event of the type {event.name!r}")
        if isinstance(event, decoding.AllBlocksCleared):
            yield Cleared()
        elif event.group or (event.medium or "GPU").upper() != "GPU":
            raise InvalidArgument(
                "the kit follows one group on the device, but an event is of group "
                f"{event.group or 0} on {event.medium or 'GPU'}; configure the manager without it"
            )
        elif isinstance(event, decoding.BlockRemoved):
            yield Removed(event.hashes)
        else:
            yield Stored(event.hashes, event.parent, event.tokens() or (), _salt_of(event))


def _salt_of(event: decoding.BlockStored) -> str | None:
    """vLLM has it among the first block's extra keys, and the kit causes no other key."""
    keys = (event.extra_keys or [None])[0] or ()
    return event.salt or next((key for key in keys if isinstance(key, str)), None)


def _drift(detail: str) -> ManagerFault:
    return ManagerFault("drift", detail)
