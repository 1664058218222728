"""The named checks. They cover what the model's rules cannot see in the events alone."""

from collections.abc import Callable
from enum import StrEnum

from kvstate import InvalidArgument
from kvstate.model import Rule


class Check(StrEnum):
    LIVE_EQUALS_MODEL = "live-equals-model"
    BLOCKS_ADD_UP = "blocks-add-up"
    HANDLES_AGREE = "handles-agree"
    HIT_EQUALS_MODEL = "hit-equals-model"
    BYTES_READ_BACK = "bytes-read-back"
    ONE_WRITER = "one-writer"
    ONLY_COMMITTED_IS_CACHED = "only-committed-is-cached"
    COMMITTED_IS_CACHED = "committed-is-cached"
    SCHEDULED_IS_SHARED = "scheduled-is-shared"
    UNWRITTEN_HAS_WRITER = "unwritten-has-writer"
    FOLLOWERS_END = "followers-end"
    TABLES_ARE_STABLE = "tables-are-stable"
    NO_IDLE_TWIN = "no-idle-twin"
    HEADROOM_STAYS = "headroom-stays"
    DROP_IS_EXACT = "drop-is-exact"
    HOLDS_STAY = "holds-stay"
    PINS_WITHIN_BUDGET = "pins-within-budget"
    PRIORITY_AS_ASKED = "priority-as-asked"
    BLANK_FIRST = "blank-first"
    LOSS_IS_NEEDED = "loss-is-needed"
    REFUSAL_CHANGES_NOTHING = "refusal-changes-nothing"
    REFUSAL_IS_NEEDED = "refusal-is-needed"
    TOO_LARGE_IS_EXACT = "too-large-is-exact"
    ASKING_AGREES = "asking-agrees"
    RESERVATION_HOLDS = "reservation-holds"
    RESIZE_IS_EXACT = "resize-is-exact"
    STOPS_AS_ASKED = "stops-as-asked"
    STATE_IS_SAVED = "state-is-saved"
    STORE_IS_EXACT = "store-is-exact"
    WINDOWS_ARE_KEPT = "windows-are-kept"
    LIMIT_HOLDS = "limit-holds"
    WANTED_GOES_LAST = "wanted-goes-last"
    HINTS_HOLD_NOTHING = "hints-hold-nothing"
    CALLS_RETURN = "calls-return"
    ENDS_EMPTY = "ends-empty"
    LOG_REBUILDS_LIVE = "log-rebuilds-live"
    REPLAY_ANSWERS = "replay-answers"
    CHECKPOINT_RESUMES = "checkpoint-resumes"
    TABLES_AGREE = "tables-agree"
    MIRROR_IS_EXACT = "mirror-is-exact"


MEANING: dict[Check, str] = {
    Check.LIVE_EQUALS_MODEL: "The manager's snapshot equals the reference model's.",
    Check.BLOCKS_ADD_UP: "Held, cached and blank blocks make up the pool, as in the model.",
    Check.HANDLES_AGREE: (
        "Handles show the tokens that the engine gave and the tables that events made, with a "
        "block for each token in view, any that `truncate` kept, and no others. No table has a "
        "reserved id, or one of another group. Returned slots lie in those tables."
    ),
    Check.HIT_EQUALS_MODEL: (
        "`match`, `admit`, `skip_ahead` and a lookup of any age give the model's brute-force hit. "
        "With `whole_media` it does not end inside an item."
    ),
    Check.BYTES_READ_BACK: (
        "Every written slot of every table and cached block, on either tier, has the value that "
        "was derived from its scope, media and whole prefix, and with `kv_lookahead` from the "
        "tokens after it. Every recurrent state, whether live, a draft's or cached, has that of "
        "its last token."
    ),
    Check.ONE_WRITER: (
        "A slot that is handed out for writing lies in a block with one holder. With stable "
        "tables, holds and pins do not count."
    ),
    Check.ONLY_COMMITTED_IS_CACHED: (
        "A prefix enters the cache only if a sequence committed or scheduled it that may store "
        "and was not built on something dropped. It counts as written only after a commit. The "
        "calls decide this, not the events."
    ),
    Check.COMMITTED_IS_CACHED: (
        "A storing sequence's committed whole blocks are in the tree, also after a duplicate. "
        "Another's unwritten block in their place delays that until a later commit."
    ),
    Check.SCHEDULED_IS_SHARED: "Scheduled whole blocks that are new and unshared enter the tree.",
    Check.UNWRITTEN_HAS_WRITER: (
        "A running sequence has scheduled each unwritten cached block, and has not committed it."
    ),
    Check.FOLLOWERS_END: (
        "`retract` ends exactly the sequences that rest on the scheduled tokens, directly or "
        "through each other."
    ),
    Check.TABLES_ARE_STABLE: (
        "With `stable_tables`, a table only grows at its end and loses blocks behind its window."
    ),
    Check.NO_IDLE_TWIN: "After a call, some table lists each block that has a duplicate.",
    Check.HEADROOM_STAYS: "An admission leaves its `headroom` available.",
    Check.DROP_IS_EXACT: "A drop leaves nothing of its prefix or scopes, and spares the rest.",
    Check.HOLDS_STAY: (
        "A hold's blocks never move. A pin's tokens hit on the device until it is removed, "
        "dropped or due, and no longer."
    ),
    Check.PINS_WITHIN_BUDGET: (
        "The blocks that pins hold, each counted once, are within `pin_budget`, and "
        "`PinBudgetExceeded` means that they would not be."
    ),
    Check.PRIORITY_AS_ASKED: (
        "Each cached block has the priority and duration that the requests asked for. It expires "
        "when the block has been idle for that long, and no sooner."
    ),
    Check.BLANK_FIRST: (
        "Blocks are evicted only for as many as are not blank. In an arena, the last victim would "
        "not have fitted, however the others were moved."
    ),
    Check.LOSS_IS_NEEDED: (
        "Unless it is dropped, a cached token is lost only when the device is full and the host "
        "is full too or may not take it. What other groups drop with a victim served no hit."
    ),
    Check.REFUSAL_CHANGES_NOTHING: (
        "An invalid call is refused. A refused call, or a question, changes and emits nothing, "
        "except that deadlines which are due take effect."
    ),
    Check.REFUSAL_IS_NEEDED: "Without reservations, `OutOfBlocks` means that blocks are short.",
    Check.TOO_LARGE_IS_EXACT: (
        "`RequestTooLarge` means that an empty pool could not serve all chunks of the request, "
        "whose beams are its forks, whatever the request ids. A call that no wait can help "
        "gets it."
    ),
    Check.ASKING_AGREES: (
        "`can_admit`, `can_append` and `available_tokens` foretell the calls, and the driver's "
        "count of chunks foretells `resize`."
    ),
    Check.RESERVATION_HOLDS: (
        "The blocks that reserved requests may still ask for are available, and such a request "
        "is never refused within its `Budget`."
    ),
    Check.RESIZE_IS_EXACT: (
        "`resize` gives the size that was asked for, and moves no block of a hold, of uncommitted "
        "tokens or of a stable table. Or it raises `ResizeBlocked`, which names holders."
    ),
    Check.STOPS_AS_ASKED: (
        "`checkpoints` are aligned, ascending and past the hit. With LRU they are the prompt's "
        "end, its fork and the caller's boundaries."
    ),
    Check.STORE_IS_EXACT: (
        "A save keeps all that is cached of its prefix. A prefetch with room gains the longest hit "
        "that the store's sound objects allow, and nothing of a scope that was dropped."
    ),
    Check.STATE_IS_SAVED: (
        "A storing sequence's recurrent state is cached by a commit at a checkpoint and by a "
        "release with all tokens committed, if there is room and a hit could end there."
    ),
    Check.WINDOWS_ARE_KEPT: (
        "A sparse window's blocks count as passed exactly if neither the hit nor a checkpoint "
        "needs them. Passed blocks never go to the host."
    ),
    Check.LIMIT_HOLDS: (
        "No call takes a tenant past its limit, except within a reservation. A tenant without a "
        "limit never meets `QuotaExceeded`."
    ),
    Check.WANTED_GOES_LAST: (
        "Without floors, a block or state of a waiting request's hit leaves the device only when "
        "every idle one that no waiting prompt touches does."
    ),
    Check.HINTS_HOLD_NOTHING: (
        "`expect` changes no answer about room, and a hint ends exactly when its request is "
        "admitted or cancelled, or the cache closes."
    ),
    Check.CALLS_RETURN: "A call ends, and raises nothing but its documented refusals.",
    Check.ENDS_EMPTY: "Releasing everything and clearing, or closing, leaves only blank blocks.",
    Check.LOG_REBUILDS_LIVE: (
        "The events, encoded and decoded, rebuild the manager's snapshot. Redacted, they keep "
        "every rule and rebuild the redacted snapshot."
    ),
    Check.REPLAY_ANSWERS: (
        "A state rebuilt from the events answers `match`, `can_admit`, `available_tokens` and "
        "`stats` as the manager does."
    ),
    Check.CHECKPOINT_RESUMES: "A model or live state restored from a snapshot follows on equal.",
    Check.TABLES_AGREE: "Each array of `BatchTables` follows from the model's tables.",
    Check.MIRROR_IS_EXACT: (
        "A router's mirror of the feed holds exactly the cached full blocks, with their true "
        "tokens and the extra keys of their salt and media. Each is announced after its parent "
        "and removed once, before its parent."
    ),
}


class CheckFailed(AssertionError):
    def __init__(self, name: Check | Rule, detail: str) -> None:
        super().__init__(f"[{name}] {detail}")
        self.name = name


def require(holds: object, check: Check, detail: str, *facts: object) -> None:
    if not holds:
        raise CheckFailed(check, detail.format(*facts))


def must_refuse(call: Callable[[], object]) -> None:
    try:
        call()
    except InvalidArgument:
        return
    raise CheckFailed(Check.REFUSAL_CHANGES_NOTHING, "an invalid call was accepted")
