"""A name for a model that changes whenever its KV would."""

import json

import torch
from transformers import PreTrainedModel
from xxhash import xxh3_128

_NOT_ABOUT_KV = ("_name_or_path", "transformers_version")


def digest_of_weights(model: PreTrainedModel) -> str:
    """Of its config and every tensor, so two copies of a model agree wherever they came from."""
    settings = {k: v for k, v in model.config.to_dict().items() if k not in _NOT_ABOUT_KV}
    digest = xxh3_128(json.dumps(settings, default=str).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"{model.config.model_type}@{digest.hexdigest()}"
