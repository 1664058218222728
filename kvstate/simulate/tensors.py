"""A real pool behind a simulation, with a stand-in for the model."""

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.config import CacheConfig
from kvstate.gpu import BlockPool
from kvstate.manager.handles import SequenceHandle

_EXACT_IN_FP32 = 1 << 24


class CheckedPool:
    """Gives each prompt token a value that depends on its whole prefix, and reads it back."""

    def __init__(self, config: CacheConfig) -> None:
        self.pool = BlockPool(config, num_layers=1, num_kv_heads=1, head_dim=1)
        self.wrong_tokens = 0

    def prefill(self, sequence: SequenceHandle, prompt: NDArray[np.int32]) -> None:
        """Write what the sequence has not reused of `prompt`, and check all of it."""
        sums = np.cumsum(prompt, dtype=np.int64) % _EXACT_IN_FP32
        keys = torch.from_numpy(sums).float().view(-1, 1, 1)
        reused = min(sequence.num_reused_tokens, len(prompt))
        self.pool.write(0, sequence.slots(reused, len(prompt)), keys[reused:], -keys[reused:])
        found_keys, found_values = self.pool.gather(0, sequence.block_table(), len(prompt))
        self.wrong_tokens += int(((found_keys != keys) | (found_values != -keys)).sum())
