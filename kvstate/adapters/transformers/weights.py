"""A name for a model that changes whenever its KV would."""

import json
from weakref import ref

import torch
from transformers import PreTrainedModel
from xxhash import xxh3_128

# Saving or loading a model changes these. Each tensor's own dtype is in the digest.
_NOT_ABOUT_KV = ("_name_or_path", "transformers_version", "architectures", "dtype")


class WeightsName:
    """Gives the digest, and can tell cheaply whether the weights were written to since."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._versions: list[tuple[ref[torch.Tensor], int]] = []

    def __call__(self) -> str:
        counted = (each for each in self._model.parameters() if not each.is_inference())
        self._versions = [(ref(each), each._version) for each in counted]
        return _digest(self._model)

    @property
    def is_stale(self) -> bool:
        """torch counts the writes of `load_state_dict` and optimizers, but none through `.data`."""
        return any(getattr(each(), "_version", None) != count for each, count in self._versions)


def _digest(model: PreTrainedModel) -> str:
    """Of its config and every tensor, so two copies of a model agree wherever they came from."""
    settings = {k: v for k, v in model.config.to_dict().items() if k not in _NOT_ABOUT_KV}
    plain = json.loads(json.dumps(settings, default=str))  # whose keys can all be compared
    digest = xxh3_128(json.dumps(plain, sort_keys=True).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"{model.config.model_type}@{digest.hexdigest()}"
