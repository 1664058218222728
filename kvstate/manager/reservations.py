"""Blocks promised to requests that must never fail, and the room that is left beside them.

A reserved request keeps its whole prompt blocks in a full-attention group to the end; those are
*firm*, as is every block that an unreserved holder has, and they count once however many share
them. All else that it holds or will hold counts through its *claim*. Such a block may be given up
while someone else still holds it, so it cannot be counted as shared:

    room = pool - firm blocks - claims

Counting firm blocks takes a pass over the tables, so it is done only when the pool is tight.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvstate.diagnostics import report
from kvstate.errors import OutOfBlocks
from kvstate.manager.core import Core
from kvstate.manager.sequence import Running
from kvstate.model.terms import Blocks
from kvstate.state.group import Group

_MOST_HOLDERS_NAMED = 5


@dataclass(slots=True, eq=False)
class Reservation:
    """Covers one request and its forks. The lists are by group."""

    num_firm: list[int]
    claims: list[int]
    decode_claims: list[int] | None  # what is enough once the prompt is committed
    members: list[Running] = field(default_factory=list)

    def join(self, running: Running) -> None:
        running.reservation = self
        self.members.append(running)

    def num_claimed_blocks_held(self, group: int) -> int:
        tables = [member.holder.tables[group] for member in self.members]
        held = [table.blocks[max(table.first, self.num_firm[group]) :] for table in tables]
        return len(held[0]) if len(held) == 1 else len(set().union(*held))

    def shortfall(self, group: int, num_blocks: int) -> int:
        """How many of these new blocks the claim does not cover."""
        return max(0, self.num_claimed_blocks_held(group) + num_blocks - self.claims[group])

    def note_commit(self) -> None:
        """Once windows have moved past the prompt, its blocks need no claim."""
        done = all(member.num_committed >= member.prompt_length for member in self.members)
        if done and self.decode_claims is not None:
            for group, claim in enumerate(self.decode_claims):
                enough = max(claim, self.num_claimed_blocks_held(group))
                self.claims[group] = min(self.claims[group], enough)
            self.decode_claims = None


def check_room(
    core: Core, group: Group, num_blocks: int, cached: Iterable[Blocks] = ()
) -> OutOfBlocks | None:
    """Is there room, beside all reservations, for new blocks and a firm hold on `cached` ones?"""
    wanted = np.frombuffer(b"".join(cached), np.int32)
    claims = _claims(core, group)
    if num_blocks + len(wanted) <= group.num_available - claims:
        return None
    firm = _firm_blocks(core, group)
    needed = num_blocks + len(wanted) - int(np.count_nonzero(firm[wanted]))
    available = group.layout.num_blocks - int(np.count_nonzero(firm)) - claims
    return OutOfBlocks(needed, available, group.index) if needed > available else None


def room(core: Core, group: Group) -> int:
    """Blocks that a request with no hit and no reservation could take."""
    if not core.reservations:
        return group.num_available
    num_firm = int(np.count_nonzero(_firm_blocks(core, group)))
    return group.layout.num_blocks - num_firm - _claims(core, group)


def refuse(core: Core, refusal: OutOfBlocks) -> OutOfBlocks:
    """Count a refusal, and name in it who holds the most. Shared blocks count for each holder."""
    held: dict[str | None, int] = {}
    others: dict[str, dict[str | None, int]] = {"pin": {}, "hold": {}, "dummy": {}}
    for holder in core.state.holders.values():
        table, tally = holder.tables[refusal.group], others.get(holder.kind, held)
        if (count := len(table.blocks) - table.first) > tally.get(holder.request, 0):
            tally[holder.request] = count
    for kind, tally in (*others.items(), ("request", held)):
        largest = sorted(tally, key=tally.__getitem__, reverse=True)[:_MOST_HOLDERS_NAMED]
        refusal.holders |= {f"{kind} {name!r}": tally.pop(name) for name in largest}
        if tally:
            refusal.holders[f"{len(tally)} more of kind {kind}"] = sum(tally.values())
    if core.reservations:
        refusal.holders["reservations"] = _claims(core, core.groups[refusal.group])
    core.counters.refusals += 1
    report(logging.DEBUG, "refused", needed=refusal.needed, available=refusal.available)
    return refusal


def _claims(core: Core, group: Group) -> int:
    return sum(reservation.claims[group.index] for reservation in core.reservations)


def _firm_blocks(core: Core, group: Group) -> NDArray[np.bool_]:
    stretches = []
    for running in core.running.values():
        table, reservation = running.holder.tables[group.index], running.reservation
        end = None if reservation is None else reservation.num_firm[group.index]
        stretches.append(table.blocks[table.first : end])
    firm = np.zeros(group.layout.num_blocks + group.layout.host_blocks, bool)
    firm[np.frombuffer(b"".join(stretches), np.int32)] = True
    return firm
