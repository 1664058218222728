"""ZMQ endpoints and the framing of vLLM's protocol. Nothing here imports pyzmq until it is used."""

import errno
import os
import re
import socket as native
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias

from kvstate.errors import ConfigError, InvalidArgument

if TYPE_CHECKING:
    import zmq

    Socket: TypeAlias = zmq.Socket[bytes]
    Context: TypeAlias = zmq.Context[Socket]

NUMBER_BYTES: Final = 8
END_OF_REPLAY: Final = b"\xff" * NUMBER_BYTES
MAX_NUMBER: Final = (1 << 63) - 1  # routers keep it in a signed integer
MAX_TOPIC_BYTES: Final = 1024
_MAX_PORT: Final = 65535
_TCP: Final = re.compile(r"tcp://(\[[\w:.%]+\]|[\w.*-]+):([0-9]{1,5}|\*)", re.ASCII)


class Message(NamedTuple):
    topic: bytes
    number: int  # the batch's sequence number
    payload: bytes


def require_zmq() -> None:
    try:
        import zmq  # noqa: F401
    except ImportError as error:
        raise ConfigError("sockets need pyzmq: pip install 'kvstate[zmq]'") from error


def check_topic(topic: object) -> bytes:
    if isinstance(topic, str) and topic.isprintable() and len(topic.encode()) <= MAX_TOPIC_BYTES:
        return topic.encode()
    raise InvalidArgument(
        f"topic must be printable text of at most {MAX_TOPIC_BYTES} bytes, not {topic!r:.60}"
    )


def check_endpoint(name: str, endpoint: object, *, bind: bool, rank: int = 0) -> str:
    """The endpoint as ZMQ takes it. Ranks are spread over consecutive ports, as in vLLM."""
    if isinstance(endpoint, str) and re.fullmatch(r"ipc://.+", endpoint) and endpoint.isprintable():
        return f"{endpoint}_dp{rank}" if rank else endpoint
    parts = _TCP.fullmatch(endpoint) if isinstance(endpoint, str) else None
    if parts is None:
        raise InvalidArgument(f"{name} must be tcp://HOST:PORT or ipc://PATH, not {endpoint!r:.80}")
    host, port = parts[1], 0 if parts[2] == "*" else int(parts[2])
    if not bind and (not port or "*" in host):
        raise InvalidArgument(
            f"{name} {endpoint} is for binding; name the host and port, as in tcp://127.0.0.1:5557"
        )
    if port + rank > _MAX_PORT:
        raise InvalidArgument(f"{name} {endpoint} needs port {port + rank}, above {_MAX_PORT}")
    host = "127.0.0.1" if host == "localhost" else host  # ZMQ resolves no names when it binds
    return f"tcp://{host}:{port + rank if port else '*'}"


def is_local(endpoint: str) -> bool:
    return endpoint.startswith(("ipc://", "tcp://127.", "tcp://[::1]:"))


def attach(socket: "Socket", endpoint: str, *, bind: bool) -> str:
    """Bind or connect. Returns the endpoint, with the port that a `*` was given."""
    import zmq

    if bind and endpoint.startswith("ipc://"):
        _require_vacant(endpoint)
    socket.set(zmq.IPV6, "[" in endpoint)
    try:
        if not bind:
            socket.connect(endpoint)
            return endpoint
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        verb = "bind" if bind else "connect to"
        raise ConfigError(f"cannot {verb} {endpoint}: {zmq.strerror(error.errno or 0)}") from None
    return socket.get_string(zmq.LAST_ENDPOINT)


def _require_vacant(endpoint: str) -> None:
    """ZMQ deletes whatever is at an ipc path, which is right only for a dead process's socket."""
    path = endpoint.removeprefix("ipc://")
    if not os.path.exists(path):
        return
    if not Path(path).is_socket():
        raise ConfigError(f"cannot bind {endpoint}: ZMQ would delete the file that is there")
    with native.socket(native.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) in (0, errno.EAGAIN):
            raise ConfigError(f"cannot bind {endpoint}: {os.strerror(errno.EADDRINUSE)}")
