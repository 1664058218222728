"""What a log says of one sequence, and the steps in which it is played again.

A log names generated tokens only when their block is stored, perhaps by another beam and long after
they got their slots. So each block past the prompt's whole ones is a page that is filled in when
its tokens turn up, and steps are played some way behind the reading.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstate.model import Media, ReuseScope
from kvstate.model.terms import TOKEN_BYTES


@dataclass(slots=True)
class Page:
    """The tokens of one block. Beams share a page for as long as they share the block."""

    tokens: bytes = b""
    source: "Page | None" = None  # that of the block that this one was copied from
    num_copied: int = 0
    copies: tuple[int, ...] = ()  # how many tokens each copy of this one took
    is_full: bool = False  # whether a block has followed it
    was_guessed: bool = False

    @property
    def known(self) -> bytes:
        """A copy that was never stored still begins as its source does."""
        page, best, most = self, self.tokens, self.num_copied * TOKEN_BYTES
        while len(best) < most and page.source is not None:
            page = page.source
            best = max(best, page.tokens[:most], key=len)
            most = min(most, page.num_copied * TOKEN_BYTES)
        return best

    def learn(self, tokens: bytes) -> bool:
        """Returns whether that comes too late, since the page has been played with other tokens."""
        page: Page | None = self
        is_late = False
        while page is not None and len(page.tokens) < len(tokens):
            page.tokens, is_late = tokens, is_late or page.was_guessed
            tokens = tokens[: page.num_copied * TOKEN_BYTES]
            page = page.source
        return is_late


@dataclass(slots=True, eq=False)
class Story:
    request: str | None
    kind: str  # the reason of the event that began it
    scope: ReuseScope
    media: tuple[Media, ...]
    head: bytes  # the prompt's whole blocks
    prompt_length: int
    size: int  # the log's tokens per block
    pages: list[Page] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of `admit` or `pin`
    is_counted: bool = False
    num_reused: int = 0
    num_named: int = 0  # how far the log has named its tokens
    num_scheduled: int = 0

    @property
    def num_blocks(self) -> int:
        return len(self.head) // (self.size * TOKEN_BYTES) + len(self.pages)

    def fork(self, kind: str) -> "Story":
        return replace(self, kind=kind, pages=self.pages[:], is_counted=False)

    def page(self, index: int) -> Page | None:
        """That of its block `index`; None within the head and past the end."""
        back = index - self.num_blocks
        return self.pages[back] if -len(self.pages) <= back < 0 else None

    def reach(self, num_blocks: int) -> None:
        while self.num_blocks < num_blocks:
            if self.pages:
                self.pages[-1].is_full = True
            self.pages.append(Page())

    def copy(self, index: int, num_tokens: int) -> None:
        if source := self.page(index):
            source.copies += (num_tokens,)
            self.cut(index)
            self.pages.append(Page(b"", source, num_tokens))

    def cut(self, num_blocks: int) -> None:
        del self.pages[max(0, len(self.pages) + num_blocks - self.num_blocks) :]

    def learn(self, index: int, tokens: bytes) -> bool:
        """The tokens from block `index` on. Returns whether any come too late."""
        step, is_late = self.size * TOKEN_BYTES, False
        self.num_named = max(self.num_named, index * self.size + len(tokens) // TOKEN_BYTES)
        self.reach(-(-self.num_named // self.size))
        for at in range(max(0, len(self.head) - index * step), len(tokens), step):
            if page := self.page(index + at // step):
                is_late |= page.learn(tokens[at : at + step])
        return is_late

    def tokens(self, start: int, end: int) -> NDArray[np.int32]:
        """With zeros for those that the log never names."""
        step, low, high = self.size * TOKEN_BYTES, start * TOKEN_BYTES, end * TOKEN_BYTES
        parts = [self.head[low:high]]
        for at in range(max(len(self.head), low - low % step), high, step):
            page = self.page(at // step) or Page()
            page.was_guessed |= len(known := page.known) < min(step, high - at)
            parts.append(known.ljust(step, b"\0")[max(0, low - at) : high - at])
        return np.frombuffer(b"".join(parts), np.int32)


Action = Literal[
    "admit", "grow", "write", "truncate", "schedule", "commit", "skip", "fork", "retract", "end",
    "expect", "resize", "call",
]  # fmt: skip


class Step(NamedTuple):
    """One call on the cache. It is put in tokens, so it suits any pool and any size of block."""

    time: float
    action: Action
    story: Story
    num_tokens: int = 0  # for a resize, bytes
    detail: Any = None
    event: int = -1  # the last of its command
