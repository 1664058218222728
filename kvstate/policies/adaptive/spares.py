"""Where to put a spare stop, for prompts that leave an earlier one shortly before its end.

A second question about a document does that, and so does a chat whose template rewrites its last
turn. The fork is seen too late for the first of them, which needs a stop that is there already.
"""

from collections import deque

import numpy as np

_SAMPLES = 256
_LEAST_GAIN = 0.01  # of the new part of a prompt; for less, its prefill is not worth a stop


class Spares:
    def __init__(self) -> None:
        self._seen: deque[tuple[int, int]] = deque(maxlen=_SAMPLES)  # when, and the distance
        self._distances = np.zeros(0, np.int64)  # ascending

    def note(self, now: int, distance: int) -> None:
        """A prompt has left an earlier one so many blocks before the stop at its end."""
        self._seen.append((now, distance))
        self._distances = np.sort([distance for _, distance in self._seen])

    def distance(self, now: int, num_new_blocks: int) -> int:
        """How far from the end a spare would have saved most for recent prompts; 0 for none."""
        if not self._seen:
            return 0
        gains = (num_new_blocks - self._distances) * np.arange(1, len(self._distances) + 1)
        best, num_requests = gains.argmax(), now - self._seen[0][0] + 1
        pays = gains[best] > _LEAST_GAIN * num_new_blocks * num_requests
        return int(self._distances[best]) if pays else 0
