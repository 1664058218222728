"""Where kvstate reports rare things. It never configures logging itself."""

import logging
from typing import Any

import structlog


def report(level: int, what: str, **facts: Any) -> None:
    """Log through structlog, or through `logging` where the application has not set it up.

    Unconfigured structlog prints every level to stdout, which belongs to the application.
    """
    if structlog.is_configured():
        structlog.get_logger("kvstate").log(level, what, **facts)
    elif (logger := logging.getLogger("kvstate")).isEnabledFor(level):
        renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
        structlog.wrap_logger(logger, processors=[renderer]).log(level, what, **facts)
