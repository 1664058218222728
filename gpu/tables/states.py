"""The recurrent states that a step reads and writes."""

import numpy as np
from numpy.typing import NDArray

from kvstate.gpu.tables.batch import Step


def states_of(step: Step, group: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The state that each sequence starts from, and the state that each token writes.

    A sequence's drafts are its last tokens, and have a state each. The others share the live one.
    """
    before, written = [], [np.zeros(0, np.int32)]
    for member, start, end in zip(step.sequences, step.starts.tolist(), step.ends.tolist()):
        table = member.block_table(group)
        held = table[table >= 0]
        # For each length from `start` to `end`, which of them is the state after so many tokens.
        after = held.take(
            np.arange(start, end + 1) - (member.num_tokens - len(held) + 1), mode="clip"
        )
        before.append(after[0])
        written.append(after[1:])
    return np.array(before, np.int64), np.concatenate(written, dtype=np.int64)
