"""Messages from rank 0 to the other ranks of a process group."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from msgspec import Struct

from kvstate.errors import ConfigError
from kvstate.model import Layout

_IDLE = timedelta(days=3650)  # an engine may be idle for longer than its group's timeout


class Greeting(Struct, frozen=True):
    """What a follower needs to keep the same blocks and tables as rank 0."""

    layout: Layout
    max_sequences: int
    max_tokens: int
    max_length: int
    ragged: bool
    form: str  # of rank 0's pool


class Move(Struct, frozen=True, array_like=True):
    """Rank 0 reads these blocks of every rank, or writes them."""

    group: int
    blocks: list[int]
    is_write: bool


class Message(Struct, frozen=True, array_like=True):
    """The events since the last message, and the step that follows them."""

    number: int
    events: bytes
    last_event: int
    is_last: bool = False
    sequences: tuple[int, ...] | None = None  # None: no step follows
    lengths: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    write_starts: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    padded_to: tuple[int, int] = (0, 0)  # sequences and tokens
    payload: Any = None
    move: Move | None = None  # in place of a step


class Channel:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        if not dist.is_initialized():
            raise ConfigError("call torch.distributed.init_process_group first")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ConfigError("this process is not in the process group")
        self._group = group or cast(dist.ProcessGroup, dist.group.WORLD)
        on_host = "gloo" in dist.get_backend(group) or device.type == "cpu"
        self._device = torch.device("cpu") if on_host else device

    def send(self, data: bytes, timeout: timedelta | None = None) -> None:
        self._broadcast(torch.tensor([len(data)]), timeout)
        self._broadcast(torch.frombuffer(bytearray(data), dtype=torch.uint8), timeout)

    def receive(self) -> bytes:
        length = int(self._broadcast(torch.zeros(1, dtype=torch.int64), _IDLE))
        data = self._broadcast(torch.empty(length, dtype=torch.uint8), _IDLE)
        return data.cpu().numpy().tobytes()

    def agree(self, problem: Exception | None) -> None:
        """Raise on every rank if any has a problem, so that none waits for a rank that has left."""
        failed = torch.tensor([-1 if problem is None else self.rank], device=self._device)
        dist.all_reduce(failed, dist.ReduceOp.MAX, self._group)
        if problem is not None:
            raise problem
        if (rank := int(failed)) >= 0:
            raise ConfigError(f"rank {rank} could not join the cache; its own error says why")

    def holds_for_all(self, holds: bool) -> bool:
        flag = torch.tensor([int(holds)], device=self._device)
        dist.all_reduce(flag, dist.ReduceOp.MIN, self._group)
        return bool(flag)

    def gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """On rank 0, every rank's tensor as bytes."""
        own = own.view(torch.uint8).to(self._device)
        found = [] if self.rank else [torch.empty_like(own) for _ in range(self.size)]
        dist.gather(own, found or None, group=self._group, group_dst=0)
        return found

    def scatter(self, like: torch.Tensor, parts: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """This rank's one of rank 0's `parts`, which are bytes."""
        own = torch.empty(like.view(torch.uint8).shape, dtype=torch.uint8, device=self._device)
        sent = [part.contiguous().to(self._device) for part in parts]
        dist.scatter(own, sent or None, group=self._group, group_src=0)
        return own

    def _broadcast(self, tensor: torch.Tensor, timeout: timedelta | None) -> torch.Tensor:
        """Gloo takes the timeout in place of the group's."""
        tensor = tensor.to(self._device)
        self._group.broadcast(tensor, 0, timeout).wait()
        return tensor
