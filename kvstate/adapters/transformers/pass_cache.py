"""What a model is given as its cache for one forward pass.

It keeps no KV, which attention takes from the pool. It is there for the latent of latent attention,
which the model shows only to its cache, and for recurrent state, which it carries from the pool and
back.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel

from kvstate.gpu import BlockPool
from kvstate.gpu.pretrained import ModelLayers

_EVERY_TOKEN = 1 << 31


class PassCache(DynamicCache):
    def __init__(
        self, model: PreTrainedModel, layers: ModelLayers, claimed_length: int = 0
    ) -> None:
        super().__init__(config=model.config if layers.state else None)
        self._state, self._claimed_length = layers.state, claimed_length
        self._is_latent = layers.kv[0].kv_layout == "MLA"
        self._latent: Tensor | None = None
        self._steps_singly = False

    @classmethod
    def if_needed(cls, model: PreTrainedModel, layers: ModelLayers) -> Self | None:
        return cls(model, layers) if layers.state or layers.kv[0].kv_layout == "MLA" else None

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._claimed_length

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        """A layer steps singly through the tokens whose states it is asked to keep."""
        return _EVERY_TOKEN if self._steps_singly else 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if self._is_latent:  # the two are then the latent and its rotary part
            self._latent = torch.cat([keys, values], dim=3).transpose(1, 2).flatten(0, 1)
        return keys, values

    def take_latent(self) -> Tensor | None:
        """That of the layer that is about to attend, as `[tokens, 1, dim]`."""
        latent, self._latent = self._latent, None
        return latent

    def load(self, pool: BlockPool, states: list[int], *, steps_singly: bool) -> None:
        """Start each row from one of the pool's states."""
        self._steps_singly = steps_singly
        ids = torch.tensor(states, device=pool.device)
        with torch.inference_mode():
            for part, tensor in enumerate(self._state):
                stored = pool.state(part)[ids]
                if tensor.is_convolution:
                    self.update_conv_state(pad(stored, (1, 0)), tensor.layer)
                else:
                    self.update_recurrent_state(stored, tensor.layer)

    def save(self, pool: BlockPool, states: list[int]) -> None:
        ids, held = torch.tensor(states, device=pool.device), self._held()
        for part, tensor in enumerate(self._state):
            pool.state(part)[ids] = held[tensor.layer, tensor.is_convolution, 0].to(tensor.dtype)

    def has_just_the_state(self) -> bool:
        """After a pass: whether the model left just the tensors that its config describes."""
        found = {key: tensor.shape[1:] for key, tensor in self._held().items()}
        return found == {(each.layer, each.is_convolution, 0): each.shape for each in self._state}

    def _held(self) -> dict[tuple[int, bool, int], Tensor]:
        """transformers keeps one more input of a convolution than the next token will read."""
        return {
            (index, is_convolution, number): tensor[..., 1:] if is_convolution else tensor
            for index, layer in enumerate(self.layers)
            for name, is_convolution in (("conv_states", True), ("recurrent_states", False))
            for number, tensor in getattr(layer, name, {}).items()
            if tensor is not None
        }
