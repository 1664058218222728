"""The promises that the cache has made: reservations and pins. Only events change them."""

from dataclasses import dataclass, field

from sortedcontainers import SortedList

from kvstate.model.snapshot import ReservationView
from kvstate.state.sequence import SequenceState


@dataclass(slots=True, eq=False)
class Reservation:
    """Covers one request and its beams."""

    terms: ReservationView
    members: dict[int, SequenceState] = field(default_factory=dict)

    def num_claimed_blocks_held(self, group: int) -> int:
        tables = [member.tables[group] for member in self.members.values()]
        held = [table.blocks[max(table.first, self.terms.firm[group]) :] for table in tables]
        return len(held[0]) if len(held) == 1 else len(set().union(*held))


class Ledger:
    def __init__(self, num_groups: int) -> None:
        self.reservations: dict[int, Reservation] = {}
        self.claims = [0] * num_groups  # of all reservations together
        self.pins: dict[str | None, SequenceState] = {}  # by name, oldest first
        self.pin_deadlines: SortedList[tuple[float, int]] = SortedList()  # with the pin's id

    def reservation_of(self, sequence: SequenceState) -> Reservation | None:
        return None if sequence.reservation is None else self.reservations[sequence.reservation]

    def reserve(self, terms: ReservationView) -> Reservation:
        reservation = self.reservations.get(terms.id)
        if reservation is None:
            reservation = self.reservations[terms.id] = Reservation(terms)
        else:
            self._count(reservation.terms, -1)
        reservation.terms = terms
        self._count(terms, 1)
        return reservation

    def enter(self, sequence: SequenceState) -> None:
        if sequence.reservation is not None:
            self.reservations[sequence.reservation].members[sequence.id] = sequence
        if sequence.kind == "pin":
            self.pins[sequence.request] = sequence
        if sequence.expires_at is not None:
            self.pin_deadlines.add((sequence.expires_at, sequence.id))

    def leave(self, sequence: SequenceState) -> None:
        if sequence.reservation is not None:
            reservation = self.reservations[sequence.reservation]
            del reservation.members[sequence.id]
            if not reservation.members:
                self._count(self.reservations.pop(sequence.reservation).terms, -1)
        if sequence.kind == "pin":
            self.pins.pop(sequence.request, None)
        if sequence.expires_at is not None:
            self.pin_deadlines.remove((sequence.expires_at, sequence.id))

    def _count(self, terms: ReservationView, sign: int) -> None:
        for group, claim in enumerate(terms.claims):
            self.claims[group] += sign * claim
