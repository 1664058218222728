"""Recording a live stream as JSON lines of `{"topic", "seq", "payload_b64"}`."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from msgspec import json

from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.router.follow.subscription import Subscription, Subscriptions


@dataclass
class Recording:
    file: str
    batches: int = 0
    payload_bytes: int = 0
    first_sequence: int | None = None
    last_sequence: int | None = None
    gaps: int = 0
    restarts: int = 0
    malformed: int = 0  # messages that were left out for lack of the protocol's three frames


def record(
    endpoint: str,
    path: Path,
    *,
    replay_endpoint: str | None,
    topic: str,
    max_batches: float,
    max_seconds: float,
    interrupted: Callable[[], bool],
    tell: Callable[[str], None],
) -> Recording:
    """Write messages to a new file until a limit is reached. Leaves no file if none came."""
    result, deadline = Recording(str(path)), monotonic() + max_seconds
    with ExitStack() as stack:
        links = stack.enter_context(closing(Subscriptions()))
        link = links.add(endpoint, replay_endpoint, topic)
        file = stack.enter_context(_create(path))
        tell(f"recording {endpoint} to {path}; Ctrl-C stops")
        while result.batches < max_batches and monotonic() < deadline and not interrupted():
            links.wait(deadline - monotonic())
            for prefix, number, payload in link.receive():
                line = {"topic": prefix.decode(errors="replace"), "seq": number}
                file.write(json.encode({**line, "payload_b64": payload}) + b"\n")
                _count(result, number, len(payload), tell)
                if result.batches >= max_batches:
                    break
            file.flush()
            if link.replay_failed:
                link.replay_failed = False
                tell(f"no replay socket answered at {replay_endpoint}; recording live batches")
        result.malformed = link.num_malformed
    if not result.batches:
        path.unlink()
        cause = _why_empty(link, endpoint, replay_endpoint, topic)
        raise UnreadableInput(f"nothing was recorded: {cause}")
    return result


def _create(path: Path) -> BinaryIO:
    try:  # only its owner may read it, since it holds prompts
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except FileExistsError:
        raise InvalidArgument(f"{path} exists and is never overwritten; name a new file") from None


def _count(result: Recording, number: int, size: int, tell: Callable[[str], None]) -> None:
    last = result.last_sequence
    if last is None:
        result.first_sequence = number
    elif number <= last:
        result.restarts += 1
        tell(f"the publisher restarted: batch {number} follows {last}")
    elif number > last + 1:
        result.gaps += 1
        tell(f"batches {last + 1} to {number - 1} were missed")
    result.last_sequence = number
    result.batches += 1
    result.payload_bytes += size


def _why_empty(link: Subscription, endpoint: str, replay_endpoint: str | None, topic: str) -> str:
    if not link.has_connected:
        return f"no ZMQ publisher answered at {endpoint}"
    if link.num_malformed:
        return f"{endpoint} sends messages, but not as the frames topic, sequence and payload"
    if link.is_catching_up:
        return f"no replay socket answered at {replay_endpoint}"
    return f"{endpoint} sent no batch" + (f" whose topic begins with {topic!r}" if topic else "")
