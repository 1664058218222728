"""The named invariants. The spec, the checker and the errors all use these names."""

from enum import StrEnum

from .events import Event
from .terms import KVStateError


class Rule(StrEnum):
    """The name of each invariant. The specification says what each one means."""

    EVENTS_IN_ORDER = "events-in-order"
    WELL_FORMED = "well-formed"
    LIFE_CYCLE = "life-cycle"
    KNOWN_SEQUENCE = "known-sequence"
    TABLE_AGREES = "table-agrees"
    HOLDERS_COUNTED = "holders-counted"
    FREED_IS_EXACT = "freed-is-exact"
    HIT_IS_LONGEST = "hit-is-longest"
    HIT_MATCHES_PROMPT = "hit-matches-prompt"
    ONE_COPY = "one-copy"
    PARENT_FIRST = "parent-first"
    CHILDREN_FIRST = "children-first"
    DETACHED_STORES_NOTHING = "detached-stores-nothing"
    UNWRITTEN_STAYS_PUT = "unwritten-stays-put"
    TIERS_ORDERED = "tiers-ordered"
    NO_DEAD_BRANCH = "no-dead-branch"
    ONE_OWNER = "one-owner"
    WITHIN_BUDGET = "within-budget"
    HELD_STAYS_PUT = "held-stays-put"
    STATE_COVERS_TOKENS = "state-covers-tokens"
    FLOORS_HOLD = "floors-hold"
    CHECKPOINT_AGREES = "checkpoint-agrees"


MEANING: dict[Rule, str] = {
    Rule.EVENTS_IN_ORDER: "Events are numbered from 0 without holes; only the first is `Created`.",
    Rule.WELL_FORMED: (
        "An event names an existing group, distinct blocks of its tier, and tokens that fill them."
    ),
    Rule.LIFE_CYCLE: "A block changes phase only along an edge of the life cycle.",
    Rule.KNOWN_SEQUENCE: "A sequence begins once, and acts only between its beginning and its end.",
    Rule.TABLE_AGREES: (
        "A sequence acts on the blocks that its table has at that place. Tables grow at the end, "
        "shrink at the end or behind a window, and are empty when the sequence finishes."
    ),
    Rule.HOLDERS_COUNTED: (
        "A block's holders are the tables that list it or a duplicate of it; its phase follows "
        "from them and the tree."
    ),
    Rule.FREED_IS_EXACT: "An event's `freed` lists exactly the blocks that it turns blank.",
    Rule.HIT_IS_LONGEST: (
        "A hit has as many whole blocks as are valid for every group and allowed, leaves a request "
        "one token to compute, and is held in full before the sequence grows."
    ),
    Rule.HIT_MATCHES_PROMPT: (
        "A reused block was stored for the same scope, media and tokens, from the first token on."
    ),
    Rule.ONE_COPY: "A position in the tree has at most one block, and a block one position.",
    Rule.PARENT_FIRST: "A block is stored under the full cached block before it in its sequence.",
    Rule.CHILDREN_FIRST: "Without a window, a block leaves the tree only after its descendants.",
    Rule.DETACHED_STORES_NOTHING: (
        "A sequence that holds a dropped block is detached, and a detached one stores nothing."
    ),
    Rule.UNWRITTEN_STAYS_PUT: (
        "A cached block that is not written yet is full and held, has no written descendant, and "
        "is never copied, pinned or given to a sequence in place of its own."
    ),
    Rule.TIERS_ORDERED: "Without a window, no device block has a host block as its parent.",
    Rule.NO_DEAD_BRANCH: "A position without a block exists only above one with a block.",
    Rule.ONE_OWNER: "A chunk has at most one owner, and only that group's blocks are in use there.",
    Rule.WITHIN_BUDGET: "Every chunk that has an owner lies within the arena's present size.",
    Rule.HELD_STAYS_PUT: (
        "A block that a transfer holds or a stable table lists is never relocated, and one that a "
        "sequence may write to only by a resize. A hit can move while it is being admitted."
    ),
    Rule.STATE_COVERS_TOKENS: (
        "A recurrent state is cached under the tokens that its sequence has committed, and serves "
        "only a hit that ends exactly there."
    ),
    Rule.FLOORS_HOLD: (
        "Floors fit the device when they are set. Another's need for room takes a tenant below its "
        "floor only by blocks that have lapsed, or when no tenant above its floor has an idle one."
    ),
    Rule.CHECKPOINT_AGREES: "A checkpoint equals the state that the events before it lead to.",
}


class InvariantViolation(KVStateError):
    """The reference model refused an event or a state. It has the `rule`, `event` and `block`."""

    def __init__(
        self, rule: Rule, detail: str, block: int | None = None, event: Event | None = None
    ) -> None:
        super().__init__(rule, detail, block, event)
        self.rule = rule
        self.detail = detail
        self.block = block
        self.event = event

    def __str__(self) -> str:
        event = self.event
        culprit = "the state" if event is None else f"event {event.number} ({event.kind})"
        place = "" if self.block is None else f" at block {self.block}"
        if place and event is not None:
            place += f" of group {event.group}"
        return f"{culprit} breaks rule '{self.rule}'{place}: {self.detail}"
