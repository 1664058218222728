"""Run a transformers causal language model with its KV in a kvstate pool."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "transformers is not installed; add it with: pip install 'kvstate[transformers]'",
        name="transformers",
    )

from kvstate.adapters.transformers.completions import Completion
from kvstate.adapters.transformers.groups import cache_groups
from kvstate.adapters.transformers.paged import PagedModel
from kvstate.adapters.transformers.support import UnsupportedModel

__all__ = ["Completion", "PagedModel", "UnsupportedModel", "cache_groups"]
