"""One manager driven step by step, with every check after each step.

No check asks which block is evicted, or when. Hits are bounded from above by what was computed,
and pinned down by the manager's own events; a request for the whole pool then shows every block
that is stuck or was dropped in silence. Where there are no events, `match` says what is cached.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, ParamSpec, SupportsIndex, TypeVar

from kvstate.errors import InvalidArgument
from kvstate.model.terms import check_count
from kvstate.testing.adapter import Adapter, StreamEvent, defines
from kvstate.testing.faults import ManagerFault
from kvstate.testing.memory import Request, SimulatedMemory
from kvstate.testing.mirror import StrictMirror, from_wire
from kvstate.testing.prefix import Prefix
from kvstate.testing.script import Script, Step

MAX_POOL_TOKENS: Final = 1 << 12  # the checks are brute force

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True)
class Coverage:
    """What a run of `check_manager` exercised. A pass with few hits or removals shows little."""

    examples: int = 0
    steps: int = 0
    hits: int = 0
    refusals: int = 0
    removed_blocks: int = 0


class Trial:
    """Drives one manager step by step, as the script in a `ManagerFault` does.

    Each step raises `ManagerFault` if a check fails after it. You name the requests yourself.
    """

    def __init__(self, adapter: type[Adapter], *, num_blocks: int, tokens_per_block: int) -> None:
        check_setup(adapter, num_blocks, tokens_per_block)
        self.coverage = Coverage(examples=1)
        self._adapter_class, self._num_blocks, self._size = adapter, num_blocks, tokens_per_block
        self._script = Script(adapter, num_blocks, tokens_per_block, [])
        self._running: dict[str, Request] = {}
        self._computed: set[Prefix] = set()  # with all of their own prefixes
        self._probes: dict[Prefix, None] = {}
        self._unused_token = 0
        self._has_events = defines(adapter, "drain")
        self._mirror, self._memory = (
            StrictMirror(tokens_per_block),
            SimulatedMemory(tokens_per_block),
        )
        self._adapter = adapter(num_blocks, tokens_per_block)

    @property
    def running(self) -> list[str]:
        return list(self._running)

    def admit(self, name: str, tokens: list[int], salt: str | None = None) -> bool:
        """Start a request. Returns False if the manager has no room."""
        if name in self._running or not tokens:
            raise InvalidArgument(f"admit needs tokens, and a name that is not running: {name!r}")
        with self._step("admit", name, list(tokens), salt):
            return self._admit(name, Prefix(salt, tuple(tokens)))

    def commit(self, name: str) -> None:
        """Commit all of a request's tokens."""
        request = self._request(name)
        with self._step("commit", name):
            self._commit(request)

    def append(self, name: str, token: int) -> bool:
        """Commit the request, and then add a generated token to it.

        If there is no room for the token, this releases the request and returns False.
        """
        request = self._request(name)
        with self._step("append", name, token):
            self._commit(request)
            if (has_room := _call(self._adapter.append, request.handle, token)) is None:
                raise InvalidArgument("append must give True or False, not None")
            if not has_room:
                self._refused(request.prompt.plus(token), len(self._running) - 1)
                self._release(request)
                return False
            request.prompt = request.prompt.plus(token)
            self._begin_writing(request)
            return True

    def release(self, name: str) -> None:
        """End a request."""
        request = self._request(name)
        with self._step("release", name):
            self._release(request)

    def clear(self) -> None:
        """Have the manager forget all that is cached."""
        if self._running:
            raise InvalidArgument(f"release {self.running} before a clear")
        with self._step("clear"):
            _call(self._adapter.clear)
            self._computed.clear()

    def finish(self) -> None:
        """Release all requests and fill the pool with new tokens. No older block may remain."""
        with self._step("finish"):
            for request in list(self._running.values()):
                self._release(request)
                self._check()
            filler = Prefix(None, (self._unused_token,) * self._num_blocks * self._size)
            self._admit("filler", filler)
            self._commit(self._running["filler"])
            self._follow_events()
            for prefix in self._mirror.blocks.values():
                if prefix != filler.cut(len(prefix.tokens)):
                    detail = f"one request holds the whole pool, yet {prefix} was never removed"
                    raise ManagerFault("leak", detail)
            self._check_matches()
            self._release(self._running["filler"])

    def close(self) -> None:
        self._adapter.close()

    @contextmanager
    def _step(self, method: str, *arguments: object) -> Iterator[None]:
        self._script.steps.append(Step(method, arguments))
        self.coverage.steps += 1
        try:
            yield
            self._check()
        except ManagerFault as fault:
            raise ManagerFault(fault.check, fault.detail, str(self._script)) from fault.__cause__

    def _request(self, name: str) -> Request:
        if name not in self._running:
            raise InvalidArgument(f"{name!r} is not running: it was refused or has been released")
        return self._running[name]

    def _admit(self, name: str, prompt: Prefix) -> bool:
        if self._has_events:
            promised = self._mirror.num_hits(prompt)
        else:
            promised = self._match(prompt.plus(self._unused_token)) // self._size
        outcome = _call(self._adapter.admit, list(prompt.tokens), prompt.salt)
        if outcome is None:
            self._refused(prompt, len(self._running))
            return False
        if not (isinstance(outcome, tuple) and len(outcome) == 2):
            raise InvalidArgument(f"admit must give (handle, reused) or None, not {outcome!r:.60}")
        num_reused = _count("admit", outcome[1])
        request = self._running[name] = Request(name, outcome[0], prompt, num_reused)
        self._check_hit("admit", prompt, request.num_written, promised)
        self.coverage.hits += request.num_written > 0
        if defines(self._adapter_class, "block_ids"):
            request.table = self._table_of(request)
            self._memory.check_hit(request)
        self._begin_writing(request)
        return True

    def _begin_writing(self, request: Request) -> None:
        self._probes[request.prompt] = None
        self._unused_token = max(self._unused_token, max(request.prompt.tokens) + 1)
        self._check_tables()
        if self._adapter_class.caches_on_admit:
            self._commit(request)

    def _commit(self, request: Request) -> None:
        length = len(request.prompt.tokens)
        self._memory.write(request)
        self._computed.update(map(request.prompt.cut, range(1, length + 1)))
        request.num_written = length
        _call(self._adapter.commit, request.handle)

    def _release(self, request: Request) -> None:
        del self._running[request.name]
        _call(self._adapter.release, request.handle)

    def _refused(self, prompt: Prefix, num_others: int) -> None:
        """Beside other requests, a manager may keep whatever headroom it likes."""
        self.coverage.refusals += 1
        if not num_others and len(prompt.tokens) <= self._num_blocks * self._size:
            raise ManagerFault("leak", f"no other request runs, yet there is no room for {prompt}")

    def _check(self) -> None:
        self._check_tables()
        self._check_counts()
        self._follow_events()
        self._check_matches()

    def _check_matches(self) -> None:
        """What hits and what requests hold must fit in the pool together."""
        size = self._size
        kept = {block for r in self._running.values() for block in r.prompt.full_blocks(size)}
        for probe in self._probes:
            prompt = probe.plus(self._unused_token)  # so that its last block can hit
            num_tokens = self._match(prompt)
            promised = self._mirror.num_hits(prompt) if self._has_events else num_tokens // size
            self._check_hit("match", prompt, num_tokens, promised)
            kept.update(prompt.cut(num_tokens).full_blocks(size))
        if not self._has_events and len(kept) > self._num_blocks:
            detail = (
                f"{len(kept)} different blocks hit or are held, in a pool of {self._num_blocks}"
            )
            raise ManagerFault("wrong-hit", detail)

    def _match(self, prompt: Prefix) -> int:
        return _count("match", _call(self._adapter.match, list(prompt.tokens), prompt.salt))

    def _follow_events(self) -> None:
        if not self._has_events:
            return
        events = _call(self._drain)
        self.coverage.removed_blocks += self._mirror.follow(
            from_wire(events) if isinstance(events, bytes) else events, self._computed
        )
        if (count := len(self._mirror.blocks)) > self._num_blocks:
            detail = (
                f"{count} blocks are announced and not removed, in a pool of {self._num_blocks}"
            )
            raise ManagerFault("leak", detail)

    def _drain(self) -> list[StreamEvent] | bytes:
        events = self._adapter.drain() or ()
        return bytes(events) if isinstance(events, bytes | bytearray | memoryview) else list(events)

    def _check_hit(self, call: str, prompt: Prefix, num_tokens: int, promised: int) -> None:
        """A manager may leave the last token to be computed, and with it the last block."""
        length, said = len(prompt.tokens), f"{call} reuses {num_tokens} tokens of {prompt}"
        if num_tokens and not (
            0 < num_tokens <= length and prompt.cut(num_tokens) in self._computed
        ):
            raise ManagerFault("wrong-hit", f"{said}, more than any request has committed")
        if not min(promised, (length - 1) // self._size) <= num_tokens // self._size <= promised:
            source = "the events promise" if self._has_events else "match promised"
            raise ManagerFault("drift", f"{said}, but {source} {promised * self._size}")

    def _check_tables(self) -> None:
        if defines(self._adapter_class, "block_ids"):
            for request in self._running.values():
                request.table = self._table_of(request)
            self._memory.check(self._running.values())

    def _table_of(self, request: Request) -> list[Hashable]:
        table = _call(self._adapter.block_ids, request.handle)
        if hasattr(table, "tolist"):  # the items of a tensor are never equal as keys
            table = table.tolist()
        if not (isinstance(table, Collection) and all(isinstance(b, Hashable) for b in table)):
            raise InvalidArgument(f"block_ids must give one flat list of ids, not {table!r:.60}")
        return list(table)

    def _check_counts(self) -> None:
        running, size = self._running.values(), self._size
        fewest = len({block for r in running for block in r.prompt.full_blocks(size)})
        most = sum(-(-len(request.prompt.tokens) // size) for request in running)
        if defines(self._adapter_class, "block_ids"):
            fewest = most = len({block for request in running for block in request.table})
        if fewest > self._num_blocks:
            detail = f"running requests hold {fewest} blocks, in a pool of {self._num_blocks}"
            raise ManagerFault("overwrite", detail)
        if defines(self._adapter_class, "num_available_blocks"):
            available = _call(self._adapter.num_available_blocks)
            taken = self._num_blocks - _count("num_available_blocks", available)
            if taken > most:
                detail = f"{taken} blocks are unavailable, but requests hold at most {most}"
                raise ManagerFault("leak", detail)
            if taken < fewest:
                detail = f"only {taken} blocks are unavailable, but requests hold {fewest}"
                raise ManagerFault("overwrite", detail)


def check_setup(adapter: object, num_blocks: int, tokens_per_block: int) -> None:
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise InvalidArgument(f"expected a subclass of Adapter, not {adapter!r:.60}")
    if missing := sorted(adapter.__abstractmethods__):
        raise InvalidArgument(f"{adapter.__name__} must define {', '.join(missing)}")
    size = check_count("tokens_per_block", tokens_per_block, 1, MAX_POOL_TOKENS)
    check_count("num_blocks", num_blocks, 1, MAX_POOL_TOKENS // size)


def _count(method: str, answer: object) -> int:
    if not isinstance(answer, SupportsIndex):
        raise InvalidArgument(f"{method} must count in integers, but gave {answer!r:.60}")
    return int(answer)


def _call(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return method(*args, **kwargs)
    except ManagerFault:
        raise
    except Exception as error:
        raise ManagerFault("crash", f"{method.__name__.lstrip('_')} raised {error!r}") from error
