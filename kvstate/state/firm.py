"""Which blocks are held firmly: by a sequence with no reservation, or in a reserved one's prompt.

`planning/room.py` says what they are for. They are counted as tables change, so that asking for
room beside reservations does not take a pass over all sequences.
"""

from collections.abc import Iterable

import numpy as np

from kvstate.model import events as ev
from kvstate.model.terms import MAX_COUNT
from kvstate.model.zeros import zeros
from kvstate.state.arena import Anchors
from kvstate.state.group import Group
from kvstate.state.ledger import Ledger
from kvstate.state.sequence import SequenceState


class FirmBlocks:
    def __init__(
        self, groups: list[Group], ledger: Ledger, sequences: Iterable[SequenceState]
    ) -> None:
        self._spaces = [group.space for group in groups]
        self._ledger = ledger
        self.holders = {space: zeros((space.num_ids,), np.int32) for space in self._spaces}
        self.totals = dict.fromkeys(self._spaces, 0)  # of the blocks that have any
        for sequence in sequences:
            count_all(self, sequence, 1)

    def count(self, sequence: SequenceState, group: int, span: range, sign: int) -> None:
        """Add or take off the firm ones among these entries of the sequence's table."""
        table, end = sequence.tables[group], span.stop
        if (reservation := self._ledger.reservation_of(sequence)) is not None:
            end = min(end, reservation.terms.firm[group])
        if blocks := table.blocks[max(span.start, table.first) : end]:
            space, ids = self._spaces[group], np.frombuffer(blocks, np.int32)
            before = self.holders[space].take(ids)
            self.holders[space][ids] = after = before + sign
            self.totals[space] += int(np.count_nonzero(after)) - int(np.count_nonzero(before))


def count_all(tally: FirmBlocks | Anchors, sequence: SequenceState, sign: int) -> None:
    for group, table in enumerate(sequence.tables):
        tally.count(sequence, group, range(len(table.blocks)), sign)


def table_entries_changed(event: ev.Event) -> range:
    """The indices at which the event may change its sequence's table."""
    if isinstance(event, ev.Checkpointed | ev.Relocated):
        return range(MAX_COUNT)
    if isinstance(event, ev.Allocated | ev.Reused | ev.Released | ev.Deduplicated) or (
        isinstance(event, ev.Moved) and not event.tier
    ):
        return range(event.start, event.start + len(event.blocks))
    return range(event.start, event.start + 1) if isinstance(event, ev.Copied) else range(0)
