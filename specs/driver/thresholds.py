"""Long runs and wide nodes have code of their own, which a tiny cache would never reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_THRESHOLDS = [
    (import_module(f"kvstate.{module}"), name)
    for module, name in (
        ("state.tree", "_FEW_BLOCKS"),
        ("state.tree", "_MOST_CHILDREN_SCANNED"),
        ("state.search", "_SHORT_BYTES"),
        ("router.publish.projection", "_FEW_REMOVALS"),
        ("router.wire.hashes", "_FEW_BLOCKS"),
        ("router.wire.encoding", "_FEW_TOKEN_BYTES"),
    )
]


@contextmanager
def lowered_thresholds() -> Iterator[None]:
    """Anything more than one counts as many."""
    usual = [getattr(*place) for place in _THRESHOLDS]
    for module, name in _THRESHOLDS:
        setattr(module, name, 1)
    try:
        yield
    finally:
        for (module, name), value in zip(_THRESHOLDS, usual):
            setattr(module, name, value)
