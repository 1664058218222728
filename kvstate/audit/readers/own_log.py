"""kvstate's own log. The reference model judges it, and the ledger only counts."""

from collections.abc import Callable
from typing import Final

from kvstate.audit.ledger import DEVICE, HOST, Dialect, Ledger, Place, Subject
from kvstate.audit.streams import Stream, Streams
from kvstate.log import Checkpoint, Gap, LogReader, verify_log
from kvstate.log.reading.reader import Item
from kvstate.model import Snapshot
from kvstate.model import events as ev

DIALECT: Final = Dialect(
    counts_copies=False, groups_share_pool=False, has_lineage=False, unit="event"
)
_TIERS: Final = (DEVICE, HOST)


def read_log(reader: LogReader, streams: Streams, progress: Callable[[float], object]) -> None:
    stream, total = streams.get("", 0), 2 * max(1, reader.last_event)
    verdict = verify_log(reader, progress=lambda so_far: progress(so_far.last_event / total))
    if verdict.damage is not None:
        raise verdict.damage
    ledger, layout = stream.ledger, reader.header.layout
    ledger.dialect = DIALECT._replace(groups_share_pool=layout.shared_blocks)
    for index, group in enumerate(layout.groups):
        sizes = (group.num_blocks - layout.reserved_blocks, group.host_blocks)
        for tier, num_blocks in zip(_TIERS, sizes):
            ledger.state_capacity(ledger.group(str(index)), tier, num_blocks)
    items, reached = reader.read(checkpoints=False), -1
    while reached < verdict.last_event:  # past a violation, events mean nothing
        item = next(items)
        if isinstance(item, list):
            item = item[: verdict.last_event - reached]
            streams.count(stream, len(item))
        reached = _take(item, stream)
        ledger.settle()
        progress(0.5 + reached / total)
    if (violation := verdict.violation) is not None:
        number = verdict.last_event if violation.event is None else violation.event.number
        ledger.place = Place(number, number)
        ledger.note(Subject("broken_rule"), detail=str(violation))


def _take(item: Item, stream: Stream) -> int:
    """Returns the last event that the ledger now reflects."""
    ledger = stream.ledger
    if isinstance(item, Checkpoint):
        _restore(item.snapshot, ledger)
        return item.snapshot.last_event
    if isinstance(item, Gap):
        ledger.place = Place(item.first_event, item.first_event)
        if item.first_event:
            stream.skip(item.first_event, item.last_event)
        else:  # a size cap removed the start, and the checkpoint makes up for it
            stream.starts_mid_stream = True
        return item.first_event - 1
    for event in item:
        ledger.place = Place(event.number, event.number)
        _apply(event, ledger)
    return item[-1].number


def _restore(snapshot: Snapshot, ledger: Ledger) -> None:
    ledger.clear()
    for run in snapshot.runs:
        if run.tier is not None:
            ledger.store(ledger.group(str(run.group)), _TIERS[run.tier], run.blocks.tolist(), None)


def _apply(event: ev.Event, ledger: Ledger) -> None:
    group = ledger.group(str(event.group))
    if isinstance(event, ev.Stored):
        ledger.store(group, DEVICE, event.blocks.tolist(), None)
        if event.replaced:
            ledger.remove(group, {HOST: event.replaced.tolist()})
    elif isinstance(event, ev.Moved):
        ledger.store(group, _TIERS[event.tier], event.targets.tolist(), None)
        ledger.remove(group, {_TIERS[1 - event.tier]: event.blocks.tolist()})
    elif isinstance(event, ev.Checkpointed):
        ledger.store(group, DEVICE, [event.target], None)
    elif isinstance(event, ev.Relocated):
        group.tiers[_TIERS[event.tier]].rename(event.blocks.tolist(), event.targets.tolist())
    elif isinstance(event, ev.Promoted):
        ledger.remove(group, {DEVICE: event.cached.tolist()})
        ledger.store(group, DEVICE, event.blocks.tolist(), None)
    elif isinstance(event, ev.Evicted | ev.LeafFreed | ev.SubtreeReleased):
        ledger.remove(group, {_TIERS[event.tier]: event.blocks.tolist()})
