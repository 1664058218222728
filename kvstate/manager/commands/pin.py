"""Pins: sequences that only keep cached prefixes on the device."""

from sys import maxsize

from kvstate.manager.commands import tables
from kvstate.manager.commands.branch import finish
from kvstate.manager.commands.retain import expire_hit
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Admitted
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.hits import Hit, group_hit
from kvstate.planning.prompt import Prompt
from kvstate.state.kinds import blocks_for
from kvstate.state.sequence import Actor
from kvstate.state.tree import DEVICE


def place(
    journal: Journal,
    roster: Roster,
    prompt: Prompt,
    hit: Hit,
    name: str | None,
    duration: float | None,
) -> Progress:
    """Hold the hit, bringing it back from the host if need be."""
    state, length = journal.state, hit.num_tokens
    expire_hit(journal, hit)
    while name is None or name in state.ledger.pins:
        name = f"pin-{roster.new_id()}"
    number, keys = roster.new_id(), prompt.keys[: prompt.num_keys * TOKEN_BYTES]
    hits = [group_hit(group, hit) for group in state.groups]
    journal.emit(
        Admitted, Actor(number, name), "pin", 0, DEVICE,
        prompt.scope, keys, prompt.key_media, length, False, True, (), duration,
    )  # fmt: skip
    sequence = state.sequences[number]
    tables.hold_hit(journal, sequence, hits, blocks_for(length, state.size), "pin")
    roster.invalidate_all()  # it may now share the last block of any
    return roster.begin(sequence, prompt, length + state.layout.kv_lookahead, length)


def expire_pins(journal: Journal, roster: Roster) -> None:
    due = journal.state.ledger.pin_deadlines.irange(maximum=(journal.now, maxsize))
    for number in sorted(number for _, number in due):
        finish(journal, roster, roster.by_id[number], "expire")
