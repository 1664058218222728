"""Choosing events by kind, request, block, scope and range. It needs no index."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from kvstate.errors import InvalidArgument
from kvstate.inspection.readable_log import Warn, readable, replayed
from kvstate.log import LogReader
from kvstate.model import events as ev
from kvstate.model.terms import ReuseScope, block_list
from kvstate.state import LiveState

_BLOCK_LISTS = ("blocks", "targets", "cached", "replaced")


class Selection(Struct, frozen=True, kw_only=True):
    """None stands for any."""

    kinds: frozenset[type[ev.Event]]
    request: str | None = None
    block: int | None = None
    group: int | None = None
    scope: ReuseScope | None = None
    start: int = 0
    stop: int | None = None

    def takes(self, event: ev.Event) -> bool:
        """All tests but that of the scope, which needs the state."""
        return (
            type(event) in self.kinds
            and event.number >= self.start
            and self.request in (None, event.request)
            and self.group in (None, event.group)
            and (self.block is None or names_block(event, self.block))
        )


def kinds_named(names: Iterable[str]) -> frozenset[type[ev.Event]]:
    known = {kind.__name__.lower(): kind for kind in ev.EVENT_TYPES}
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if str(name).lower() not in known:
            choices = ", ".join(kind.__name__ for kind in ev.EVENT_TYPES)
            raise InvalidArgument(f"there is no kind of event {name!r:.60}; there are {choices}")
    return frozenset(known[name.lower()] for name in names or known)


def blocks_named(event: ev.Event) -> bytes:
    """Every block that the event lists, packed."""
    if isinstance(event, ev.Copied | ev.Checkpointed):
        return block_list([event.source, event.target]).tobytes()
    return b"".join([getattr(event, name, b"") for name in _BLOCK_LISTS])


def names_block(event: ev.Event, block: int) -> bool:
    return has_block(blocks_named(event), block)


def has_block(packed: bytes, block: int) -> bool:
    """As `in`, which would make a Python integer of each block."""
    wanted = block_list([block]).tobytes()
    at = packed.find(wanted)
    while at > 0 and at % len(wanted):
        at = packed.find(wanted, at + 1)
    return at >= 0


def select(reader: LogReader, wanted: Selection, warn: Warn, *, follow: bool) -> Iterator[ev.Event]:
    start, stop = wanted.start, wanted.stop
    if stop is not None and stop <= start:
        return
    marked: Iterator[tuple[ev.Event, bool]]
    if wanted.scope is None:
        items = readable(reader, warn, start, follow=follow)
        marked = ((event, True) for item in items if isinstance(item, list) for event in item)
    else:
        steps = replayed(reader, warn, start, follow=follow, before=_scopes_of)
        marked = ((event, wanted.scope in scopes) for event, _, scopes in steps)
    for event, is_in_scope in marked:
        if stop is not None and event.number >= stop:
            return
        if is_in_scope and wanted.takes(event):
            yield event
        if event.number + 1 == stop:  # following would otherwise wait for one more
            return


def _scopes_of(event: ev.Event, state: LiveState) -> set[ReuseScope]:
    """That of the sequence that caused the event, and those of the cached blocks that it takes."""
    scopes = {event.scope} if isinstance(event, ev.Admitted | ev.Moved | ev.StoreEvent) else set()
    sequence = event.parent if isinstance(event, ev.Forked) else event.sequence
    if sequence in state.sequences:
        scopes.add(state.sequences[sequence].scope)
    if isinstance(event, ev.Evicted | ev.SubtreeReleased | ev.Reprioritized):
        scopes.update(run.scope for run in state.groups[event.group].tree.carve(event.blocks))
    return scopes
