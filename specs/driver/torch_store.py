"""Labels in the real torch pool."""

from collections.abc import Sequence

import numpy as np
import torch

from kvstate import CacheConfig
from kvstate.gpu import BlockPool
from specs.driver.labels import LABEL_BITS

_HALF = LABEL_BITS // 2  # float32 holds 24 bits exactly


class TorchStore:
    """One layer for each group. K has the high half of a label and V the low half."""

    def __init__(self, config: CacheConfig) -> None:
        torch.set_num_threads(1)
        self.size = config.tokens_per_block
        layers = range(len(config.groups))
        self.pool = BlockPool(
            config,
            num_layers=len(layers),
            num_kv_heads=1,
            head_dim=1,
            layer_groups=list(layers),
            dtype=torch.float32,
        )

    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None:
        halves = torch.tensor([divmod(label, 1 << _HALF) for label in labels], dtype=torch.float32)
        keys, values = halves.view(-1, 2, 1, 1).unbind(1)
        self.pool.write(group, torch.tensor(slots), keys, values)

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        layout = self.pool.layout.groups[group]
        everything = self.pool.read_blocks(range(layout.num_blocks + layout.host_blocks), group)
        halves = everything.numpy().reshape(-1, 2, self.size)[list(blocks)].astype(np.int64)
        labels: list[int] = (halves[:, 0] << _HALF | halves[:, 1]).ravel().tolist()
        return labels
