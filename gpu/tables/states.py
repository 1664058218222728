"""The recurrent states that a step reads and writes."""

import numpy as np
from numpy.typing import NDArray

from kvstate.gpu.tables.batch import Step


def states_of(step: Step, group: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The state that each sequence starts from, and the state that each token writes.

    A sequence's drafts are its last tokens, and have a state each. The others share the live one.
    """
    tables = [member.block_table(group) for member in step.sequences]
    if not tables:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    ids, sizes = np.concatenate(tables, dtype=np.int64), np.array([len(t) for t in tables])
    last = sizes.cumsum() - 1
    live = last + 1 - np.add.reduceat(ids >= 0, last + 1 - sizes)  # a follower's begin with -1
    # The state after n tokens is at `origin + n`, unless that lies before the live one.
    origin = last - np.array([member.num_tokens for member in step.sequences])
    counts = step.ends - step.starts
    written = np.arange(counts.sum()) + (origin + step.ends - counts.cumsum() + 1).repeat(counts)
    return ids[np.maximum(origin + step.starts, live)], ids[
        np.maximum(written, live.repeat(counts))
    ]
