"""Objects in an S3 bucket, which evicts by its own expiry rules. Settings come from `AWS_*`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from kvstate.errors import ConfigError
from kvstate.stores.backends.protocol import Item, batches, public_name, scatter

Argument = TypeVar("Argument")

_REQUESTS_AT_ONCE = 32


class S3Store:
    is_remote = True

    def __init__(self, url: str) -> None:
        try:
            self.name = public_name(url)
            if self.name != url:
                raise ValueError
            self._bucket = obstore.store.S3Store.from_url(
                url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
            )
        except (ValueError, BaseError):
            raise ConfigError(
                "the store's URL must be s3://bucket[/prefix], with valid AWS_* variables for its "
                "credentials, region and endpoint"
            ) from None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [head is not None for head in _each(self._bucket.head_async, keys)]

    def get_into(self, items: Sequence[Item]) -> Iterator[int | None]:
        async def get(item: Item) -> int | None:
            response = await self._bucket.get_async(item[0])
            return scatter(memoryview(await response.bytes_async()), item[1])

        for batch in batches(items):
            yield from _each(get, batch)

    def put(self, items: Sequence[Item]) -> None:
        async def create(item: Item) -> None:
            await self._bucket.put_async(item[0], b"".join(item[1]), mode="create")

        _each(create, items, expected=AlreadyExistsError)

    def touch(self, keys: Sequence[str]) -> None:
        """S3 expires objects by age, whatever their use."""

    def delete(self, keys: Sequence[str]) -> None:
        _each(self._bucket.delete_async, keys)

    def close(self) -> None:
        """The client has nothing to close."""


def _each(
    request: Callable[[Argument], Awaitable[Any]],
    arguments: Sequence[Argument],
    expected: type[Exception] = FileNotFoundError,
) -> list[Any]:
    """The results of requests that run side by side, with None for the `expected` error."""

    async def one(argument: Argument, turn: asyncio.Semaphore) -> Any:
        async with turn:
            try:
                return await request(argument)
            except expected:
                return None

    async def run() -> list[Any]:
        turn = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        return await asyncio.gather(*(one(argument, turn) for argument in arguments))

    return asyncio.run(run())
