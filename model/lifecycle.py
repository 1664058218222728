"""The life cycle of a block, declared once.

A block is either in the tree or not, and either held or not, which makes four phases. The run-time
check, the diagram and the table in the spec all derive from `LIFECYCLE`.
"""

from enum import Enum

from transitions import Machine


class Phase(Enum):
    """Where a block is in its life."""

    BLANK = "blank"  # holds nothing of value
    PRIVATE = "private"  # held, and not in the tree
    ACTIVE = "active"  # held, and in the tree
    IDLE = "idle"  # in the tree, and evictable

    __hash__ = object.__hash__  # Enum's own is Python code, and the model hashes once a block


LIFECYCLE = Machine(model=None, states=Phase, initial=Phase.BLANK, auto_transitions=False)
LIFECYCLE.add_transition("allocate", Phase.BLANK, Phase.PRIVATE)
LIFECYCLE.add_transition("store", Phase.PRIVATE, Phase.ACTIVE)
LIFECYCLE.add_transition("reuse", [Phase.IDLE, Phase.ACTIVE], Phase.ACTIVE)
LIFECYCLE.add_transition("release", Phase.PRIVATE, Phase.BLANK)  # by the last holder
LIFECYCLE.add_transition("release", Phase.ACTIVE, Phase.IDLE)
LIFECYCLE.add_transition("free_leaf", Phase.ACTIVE, Phase.PRIVATE)
LIFECYCLE.add_transition("evict", Phase.IDLE, Phase.BLANK)
LIFECYCLE.add_transition("release_subtree", Phase.IDLE, Phase.BLANK)
LIFECYCLE.add_transition("release_subtree", Phase.ACTIVE, Phase.PRIVATE)
LIFECYCLE.add_transition("deduplicate", Phase.PRIVATE, Phase.BLANK)
LIFECYCLE.add_transition("supersede", Phase.ACTIVE, Phase.BLANK)  # by its duplicate
LIFECYCLE.add_transition("offload_from", Phase.IDLE, Phase.BLANK)
LIFECYCLE.add_transition("offload_to", Phase.BLANK, Phase.IDLE)
LIFECYCLE.add_transition("onboard_from", Phase.ACTIVE, Phase.BLANK)
LIFECYCLE.add_transition("onboard_to", Phase.BLANK, Phase.ACTIVE)
LIFECYCLE.add_transition("checkpoint", [Phase.BLANK, Phase.PRIVATE], Phase.IDLE)  # copied, or not
# The blank target of a relocation takes over whatever phase the block had.
LIFECYCLE.add_transition("relocate", [Phase.PRIVATE, Phase.ACTIVE, Phase.IDLE], Phase.BLANK)
LIFECYCLE.add_transition("reprioritize", Phase.IDLE, Phase.IDLE)
LIFECYCLE.add_transition("reprioritize", Phase.ACTIVE, Phase.ACTIVE)

# Firing a trigger costs about 10 microseconds; a step in this table costs a dict lookup.
NEXT_PHASE: dict[str, dict[Phase, Phase]] = {
    trigger: {
        Phase[str(edge.source)]: Phase[str(edge.dest)]
        for edges in event.transitions.values()
        for edge in edges
    }
    for trigger, event in LIFECYCLE.events.items()
}
