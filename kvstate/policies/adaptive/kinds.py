"""The kinds of prefix whose reuse is learned apart. Kinds of one family borrow from each other."""

from bisect import bisect_left

_TURN_BOUNDS = (0, 2)
_NEW_TOKEN_BOUNDS = (1024, 4096, 16384)
_VISIT_BOUNDS = (1, 2, 4, 8)
_WAY_BOUNDS = (2, 4, 8)

FAMILY_SIZE = (len(_TURN_BOUNDS) + 1) * (len(_NEW_TOKEN_BOUNDS) + 1)
TAIL, REPLY, SHARED, NUM_KINDS = range(0, 4 * FAMILY_SIZE, FAMILY_SIZE)
# The families of a hybrid cache's stops. A prompt has gone on from one that is PASSED.
END, REPLY_END, BOUNDARY, SPARE, PASSED, FORK, NUM_STOP_KINDS = range(
    0, 7 * FAMILY_SIZE, FAMILY_SIZE
)


def tail_kind(turn: int, num_new_tokens: int) -> int:
    """Of a prompt's own part: by how often it has been continued, and by how much at last."""
    size = bisect_left(_NEW_TOKEN_BOUNDS, num_new_tokens)
    return TAIL + bisect_left(_TURN_BOUNDS, turn) * (len(_NEW_TOKEN_BOUNDS) + 1) + size


def reply_kind(prompt_kind: int) -> int:
    """Of the tokens generated after such a prompt. Some clients send them back and some do not."""
    return REPLY + (prompt_kind - TAIL if prompt_kind < REPLY else 0)


def shared_kind(visits: int) -> int:
    """Of a prefix that prompts continue in different ways."""
    return SHARED + bisect_left(_VISIT_BOUNDS, visits)


def fork_kind(turn: int, ways: int) -> int:
    """Of a stop that prompts leave in several ways. Late in a chat, that is mostly an edit."""
    by_turn = bisect_left(_TURN_BOUNDS, turn) * (len(_WAY_BOUNDS) + 1)
    return FORK + by_turn + bisect_left(_WAY_BOUNDS, ways)


def family_of(kind: int) -> int:
    return kind - kind % FAMILY_SIZE
