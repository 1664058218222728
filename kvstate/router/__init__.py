"""Telling routers what the cache holds, in vLLM's event protocol, and following such streams.

pyzmq is imported only when a socket is opened.
"""

from kvstate.router.follow.mirror import Mirror, Overlap
from kvstate.router.publish.feed import RouterFeed
from kvstate.router.publish.publisher import PublisherStats, RouterPublisher

__all__ = ["Mirror", "Overlap", "PublisherStats", "RouterFeed", "RouterPublisher"]
