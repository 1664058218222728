"""Dummy batches for warming an engine up, such as for capturing CUDA graphs."""

import logging
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from kvstate.arguments import check_list
from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import check_count
from kvstate.planning.capacity import Budget


@dataclass(frozen=True, slots=True)
class WarmupBatch:
    """One request as long as fits, after `batch_size - 1` requests of one token."""

    batch_size: int
    lengths: tuple[int, ...]  # of the prompts, without draft and extra tokens
    sequences: list[SequenceHandle]  # one for each beam
    draft_sequences: list[SequenceHandle]  # empty without a draft manager


class WarmupPlan:
    """Batches of dummy sequences for warm-up. Iterating gives one batch of each size.

    A batch has one prompt that is as long as fits, up to `max_length`, and the others have one
    token. It has `batch_size`, `lengths`, `sequences` and, from the `draft` manager,
    `draft_sequences`. Each batch is released before the next is made.

    Use the plan in a `with` block, so that an exception in the loop releases the batch at once.
    """

    def __init__(
        self,
        target: KVCacheManager,
        batch_sizes: Iterable[int],
        max_length: int,
        *,
        draft: KVCacheManager | None = None,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
    ) -> None:
        budget = Budget(0, beam_width, draft_tokens, extra_tokens)
        self._managers = {"target": target} | ({"draft": draft} if draft else {})
        for role, manager in self._managers.items():
            if not isinstance(manager, KVCacheManager):
                raise InvalidArgument(f"{role} must be a KVCacheManager, not {manager!r:.60}")
        if draft is target:
            raise InvalidArgument("the draft model needs a manager of its own")
        sizes = check_list("batch sizes", batch_sizes)
        self._sizes = [check_count("a batch size", size, 1) for size in sizes]
        self._max_length = check_count("max_length", max_length, 1)
        self._shape = {
            "beam_width": budget.beam_width,
            "draft_tokens": budget.draft_tokens,
            "extra_tokens": budget.extra_tokens,
        }
        self._held = ExitStack()
        self.skipped: dict[int, str] = {}  # each size that had no room, with the reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def __iter__(self) -> Generator[WarmupBatch, None, None]:
        for size in self._sizes:
            with self._held:
                if (batch := self._build(size)) is not None:
                    yield batch

    def _build(self, size: int) -> WarmupBatch | None:
        short = [1] * (size - 1)
        longest = self._max_length
        for role, manager in self._managers.items():
            longest = min(longest, manager.available_tokens(beside=short, **self._shape))
            if not longest:
                self.skipped[size] = reason = (
                    f"the {role} cache has no room for {size} requests of one token at beam width "
                    f"{self._shape['beam_width']} ({manager.num_available_blocks} blocks available)"
                )
                report(logging.WARNING, "warm-up batch skipped", batch_size=size, reason=reason)
                return None
        lengths = (*short, longest)
        made = {role: self._add(manager, lengths) for role, manager in self._managers.items()}
        return WarmupBatch(size, lengths, made["target"], made.get("draft", []))

    def _add(self, manager: KVCacheManager, lengths: tuple[int, ...]) -> list[SequenceHandle]:
        sequences = manager.add_dummy_sequences(lengths, **self._shape)
        assert sequences is not None, "asking and allocating share one calculation"
        self._held.callback(_release, manager, tuple(sequences))
        return sequences


def _release(manager: KVCacheManager, sequences: Iterable[SequenceHandle]) -> None:
    for sequence in sequences:
        if not sequence.is_released:
            manager.release(sequence)
