"""Telling routers what the cache holds, in vLLM's event protocol, and following such streams.

pyzmq is imported only when a socket is opened.
"""

from kvstate.router.feed import RouterFeed
from kvstate.router.mirror import Mirror, Overlap
from kvstate.router.publisher import PublisherStats, RouterPublisher

__all__ = ["Mirror", "Overlap", "PublisherStats", "RouterFeed", "RouterPublisher"]
