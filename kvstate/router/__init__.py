"""Telling routers what the cache holds, in vLLM's event protocol."""

from kvstate.router.feed import RouterFeed

__all__ = ["RouterFeed"]
