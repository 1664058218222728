"""Finding leaks in a stream of KV events: kvstate's log, TensorRT-LLM's, vLLM's or SGLang's."""

from kvstate.audit.capture import audit_capture
from kvstate.audit.results import Audit, Finding, PoolUse, StreamSummary, TierUse

__all__ = ["Audit", "Finding", "PoolUse", "StreamSummary", "TierUse", "audit_capture"]
