"""The live state: the same facts as the reference model, kept by runs of blocks.

Only `LiveState.apply` changes it. It trusts its events; the reference model is what checks them.
"""

from kvstate.state.live import LiveState

__all__ = ["LiveState"]
