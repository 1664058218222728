"""What the pool's blocks would contain if an engine wrote KV through the manager's tables."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from kvstate.testing.faults import ManagerFault
from kvstate.testing.prefix import Prefix


@dataclass(eq=False)
class Request:
    name: str
    handle: Any
    prompt: Prefix  # with the tokens appended so far
    num_written: int  # reused or committed
    table: list[Hashable] = field(default_factory=list)


class SimulatedMemory:
    """Managers copy partly filled blocks unseen, so only full blocks have known contents."""

    def __init__(self, tokens_per_block: int) -> None:
        self._size = tokens_per_block
        self._contents: dict[Hashable, Prefix] = {}

    def check_hit(self, request: Request) -> None:
        if (wrong := self._misread(request)) is not None:
            raise ManagerFault("wrong-hit", f"{request.name} reuses {wrong}")

    def write(self, request: Request) -> None:
        self._contents.update(zip(request.table, request.prompt.full_blocks(self._size)))

    def check(self, running: Collection[Request]) -> None:
        """An engine may write uncommitted tokens at any time, so their blocks count as spoilt."""
        for request in running:
            if len(request.table) * self._size < len(request.prompt.tokens):
                detail = f"{request.name} has only the blocks {request.table} for {request.prompt}"
                raise ManagerFault("overwrite", detail)
            for block in self._to_be_written(request):
                self._contents.pop(block, None)
                for other in running:
                    if other.table.count(block) > (other is request):
                        detail = f"{request.name} writes to block {block}, which {other.name} reads"
                        raise ManagerFault("overwrite", detail)
        for request in running:
            if (wrong := self._misread(request)) is not None:
                raise ManagerFault("overwrite", f"{request.name} now reads {wrong}")

    def _to_be_written(self, request: Request) -> list[Hashable]:
        is_done = request.num_written == len(request.prompt.tokens)
        return [] if is_done else request.table[request.num_written // self._size :]

    def _misread(self, request: Request) -> str | None:
        written = request.prompt.cut(request.num_written)
        for block, wanted in zip(request.table, written.full_blocks(self._size)):
            if (found := self._contents.get(block)) != wanted:
                return f"block {block} for {wanted}, but it holds {found or 'no finished KV'}"
        return None
