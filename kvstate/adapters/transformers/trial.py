"""Running a model through a small pool, to catch what no config tells.

Some layers ignore positions, or mix tokens themselves. Mamba's layers in transformers forget their
state when they are given several tokens at once.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.groups import with_groups
from kvstate.adapters.transformers.runner import Runner
from kvstate.adapters.transformers.support import differs, refusal, trial_pass
from kvstate.config import CacheConfig
from kvstate.gpu.pretrained import ModelLayers
from kvstate.manager.handles import SequenceHandle

_TOKENS = [5, 6, 7, 8, 9, 10, 11]


def must_step_singly(model: PreTrainedModel, layers: ModelLayers) -> bool:
    """Whether its recurrent layers resume rightly only so. Raises if the model is wrong anyway."""
    config = with_groups(CacheConfig(num_blocks=6, tokens_per_block=4), model)
    is_wide = model.dtype.itemsize >= 4
    with trial_pass(model), torch.no_grad():
        expected = model(input_ids=torch.tensor([_TOKENS], device=model.device)).logits[0, -1]
        for steps_singly in (False, True):
            runner = Runner(model, layers, config, steps_singly=steps_singly)
            with runner.cache as cache:
                whole, sequence = cache.admit(_TOKENS[:-1]), cache.admit(_TOKENS[:4])
                runner.forward([whole, sequence])
                if layers.state:
                    cache.extend(sequence, _TOKENS[4:-1])
                    runner.forward([sequence], num_tokens=2)
                    # A lost state can move the logits by less than rounding does.
                    resumed, right = (_first_state(runner, layers, s) for s in (sequence, whole))
                    tolerance = 0.005 if is_wide else 0.05
                    if any(differs(one, other, tolerance) for one, other in zip(resumed, right)):
                        continue
                cache.extend(sequence, rest := _TOKENS[sequence.num_tokens :])
                found = runner.forward([sequence], num_tokens=len(rest))[0]
            if differs(found, expected, 0.005 if is_wide else 0.1):
                raise refusal(model, "its logits change when its KV comes from a pool")
            return steps_singly
    raise refusal(model, "its recurrent layers do not resume rightly from a saved state")


def _first_state(runner: Runner, layers: ModelLayers, sequence: SequenceHandle) -> list[Tensor]:
    """Only the first recurrent layer's, since rounding grows from layer to layer."""
    own = [part for part, each in enumerate(layers.state) if each.layer == layers.state[0].layer]
    return [runner.pool.state(part)[sequence.state] for part in own]
