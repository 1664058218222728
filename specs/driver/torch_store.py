"""Labels in the real torch pool."""

from collections.abc import Sequence

import numpy as np
import torch

from kvstate import CacheConfig
from kvstate.gpu import BlockPool
from specs.driver.labels import LABEL_BITS
from specs.driver.stores import GARBAGE, LAYER_BYTES

_HALF = LABEL_BITS // 2  # float32 holds 24 bits exactly


class TorchStore:
    """K has the high half of a label and V the low half. A state has the two in turn.

    A group has one layer, or as many as its bytes for a token call for.
    """

    def __init__(self, config: CacheConfig) -> None:
        torch.set_num_threads(1)
        self._layout, self.size = config.layout, config.tokens_per_block
        sizes = [group.block_bytes // self.size for group in self._layout.groups if not group.state]
        self._head_dim = 2 if all(sizes) else 1
        self._groups = [g for g, size in enumerate(sizes) for _ in range(size // LAYER_BYTES or 1)]
        self.pool = BlockPool(
            config,
            num_layers=len(self._groups),
            num_kv_heads=1,
            head_dim=self._head_dim,
            layer_groups=self._groups,
            dtype=torch.float32,
        )

    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None:
        halves = torch.tensor([divmod(label, 1 << _HALF) for label in labels], dtype=torch.float32)
        for part in range(len(self._layout.groups[group].state)):
            states = self.pool.state(part)
            rows = halves.repeat(1, states[0].numel() // 2)
            states[list(slots)] = rows.view(-1, *states.shape[1:])
        keys, values = halves.view(-1, 2, 1, 1).expand(-1, -1, -1, self._head_dim).unbind(1)
        for layer, owner in enumerate(self._groups):
            if owner == group:
                self.pool.write(layer, torch.tensor(slots), keys, values)

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        found = self.pool.read_blocks(list(distinct := dict.fromkeys(blocks)), group).numpy()
        found = found[list(map(list(distinct).index, blocks))]
        if self._layout.groups[group].state:
            halves = found.view(np.float32).reshape(len(blocks), -1, 2).swapaxes(1, 2)
        else:
            by_layer = found.reshape(len(blocks), -1, 2, self.size, self._head_dim)
            halves = by_layer.transpose(0, 3, 2, 1, 4).reshape(len(blocks) * self.size, 2, -1)
        with np.errstate(invalid="ignore"):  # a slot that was never written may have any bits
            high, low = halves.astype(np.int64).swapaxes(0, 1)
        copies = high << _HALF | low
        labels: list[int] = np.where(np.ptp(copies, axis=1), GARBAGE, copies[:, 0]).tolist()
        return labels
