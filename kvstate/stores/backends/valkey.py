"""Objects on a Valkey or Redis server, which evicts by its own `maxmemory-policy`."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import valkey

from kvstate.errors import ConfigError
from kvstate.stores.backends.protocol import Item, batches, public_name, scatter

_PREFIX = "kvstate:"
_TIMEOUT_SECONDS = 3  # frees a background thread; a request waits only for its own deadline


class ValkeyStore:
    is_remote = True

    def __init__(self, url: str) -> None:
        try:
            self.name = public_name(url)
            self._client: Any = valkey.Valkey.from_url(
                url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
            # The client would take any other path for database 0, and refuse options only later.
            if not re.fullmatch(r"\w+://[^/]+/?\d*", self.name):
                raise ValueError
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # which does not connect
        except (ValueError, TypeError, valkey.exceptions.ValkeyError):
            raise ConfigError(
                "the store's URL is not like valkey://[[user]:password@]host[:port][/database], "
                "or has an option that the client lacks; "
                "special characters in a password must be percent-encoded"
            ) from None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(map(bool, self._run(("EXISTS", _PREFIX + key) for key in keys)))

    def get_into(self, items: Sequence[Item]) -> Iterator[int | None]:
        for batch in batches(items):
            values = self._run(("GET", _PREFIX + key) for key, _ in batch)
            yield from map(scatter, values, (buffers for _, buffers in batch))

    def put(self, items: Sequence[Item]) -> None:
        try:
            for batch in batches(items):
                self._run(("SET", _PREFIX + key, b"".join(parts), "NX") for key, parts in batch)
        except valkey.exceptions.OutOfMemoryError:
            raise OSError(errno.ENOSPC, "the server is at maxmemory, and evicts nothing") from None

    def touch(self, keys: Sequence[str]) -> None:
        self._client.touch(*(_PREFIX + key for key in keys))

    def delete(self, keys: Sequence[str]) -> None:
        self._client.unlink(*(_PREFIX + key for key in keys))

    def close(self) -> None:
        self._client.close()

    def _run(self, commands: Iterable[tuple[str | bytes, ...]]) -> list[Any]:
        """In one round trip."""
        with self._client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:  # the client's own way would copy the value into the message
            if isinstance(reply, Exception):
                raise reply
        return replies
