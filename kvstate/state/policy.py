"""What an eviction policy is: the tree tells it of candidates, and the manager asks it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from kvstate.model.terms import GroupLayout, Layout, Media, ReuseScope
from kvstate.state.run import Run


class Stops(NamedTuple):
    """Places in the prompt that is being admitted, in tokens."""

    num_reused: int
    fork: int  # where it leaves the cached KV
    end: int  # the most that the same prompt could hit
    boundaries: tuple[int, ...]  # those that the caller named
    step: int  # a checkpoint is rounded down to a multiple of it


class EvictionPolicy(ABC):
    """The base of a policy of your own, which chooses the idle device runs to evict.

    The manager makes one for each space of ids, or one for a memory budget. A policy reads runs and
    never changes them. A run may shrink while it is on offer, but its priority changes only between
    offers.
    """

    @abstractmethod
    def offer(self, run: Run) -> None:
        """The run may now go: it is idle, and is a leaf on the device or in a window group."""

    @abstractmethod
    def withdraw(self, run: Run) -> None:
        """An offered run is no longer a candidate: it is held, gone, or has a child again."""

    @abstractmethod
    def victim(self) -> Run:
        """Return the run to evict from next. Its last blocks go first.

        This is asked only while some run is on offer. Naming an idle ancestor of an offered run
        releases that ancestor's whole subtree.
        """

    def portion(self, run: Run) -> int:
        """Optional: the most blocks to take from this victim before asking for another."""
        return len(run.blocks)

    def attached(self, layout: Layout) -> None:  # noqa: B027
        """Optional: the policy is about to serve a cache with this layout."""

    def resized(self, factor: float) -> None:  # noqa: B027
        """Optional: device and host together now have `factor` times their first memory."""

    def checkpoints(self, stops: Stops) -> Iterable[int]:
        """Optional: where to keep a recurrent state or a sparse window of the latest prompt."""
        return stops.fork, stops.end, *stops.boundaries

    def admitted(  # noqa: B027
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], num_reused: int
    ) -> None:
        """Optional: a request with this packed prompt begins, reusing so many tokens."""

    def releasing(  # noqa: B027
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], last: Run
    ) -> None:
        """Optional: a request is about to let go of its runs, of which `last` is the deepest."""


PolicyFactory: TypeAlias = Callable[[GroupLayout, int], EvictionPolicy]  # int: tokens per block
