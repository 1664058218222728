"""The prompts of waiting requests, in a tree of their own.

Announcing a request marks no cached block. Instead each victim is looked up here, which costs a few
dict lookups for one that nobody wants, and also finds blocks that were cached after the call.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import ref

from msgspec import Struct

from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope
from kvstate.planning.prompt import Prompt
from kvstate.state.run import Run
from kvstate.state.search import common_tokens, media_starts

_Key: TypeAlias = bytes | tuple[bytes, tuple[Media, ...]]  # a token, and media that start at it
_Starts: TypeAlias = dict[int, tuple[Media, ...]]  # media, under the byte at which they start
_NO_MEDIA: _Starts = {}
_FIRST_GLANCE = 256  # bytes; prompts that differ mostly do so at once


class Hint(ref[Any]):
    """One waiting request. It refers weakly to its handle, so that it can end with that."""

    __slots__ = ("due", "order", "prompt", "since", "starts", "withheld")

    prompt: Prompt
    starts: _Starts
    order: int  # lower is sooner
    since: tuple[int, int]  # the last event before it was announced, and its rank
    due: int  # the count of admissions at which it lapses
    withheld: dict[Run, Callable[[Run], None]]  # runs that are kept for it, and how to give each up

    __hash__ = object.__hash__  # a reference's own needs its object alive
    __eq__ = object.__eq__


class Branch(Struct, eq=False):
    """A stretch that some waiting prompts share. Media start only at a branch's first token."""

    keys: bytes  # of one of those prompts, from its first token on
    end: int  # in bytes
    hints: dict[Hint, None]
    children: "dict[_Key, Branch]"


class WaitingPrompts:
    def __init__(self, tokens_per_block: int) -> None:
        self._block_bytes = tokens_per_block * TOKEN_BYTES
        self._roots: dict[ReuseScope, Branch] = {}

    def add(self, hint: Hint) -> None:
        prompt = hint.prompt
        keys, length = prompt.keys, prompt.num_keys * TOKEN_BYTES
        starts = hint.starts = _starts(prompt) if prompt.key_media else _NO_MEDIA
        if (branch := self._roots.get(prompt.scope)) is None:
            branch = self._roots[prompt.scope] = Branch(b"", 0, {}, {})
        branch.hints[hint] = None
        stops = list(starts) if starts else ()
        while (at := branch.end) < length:
            key, stop = _key(keys, at, starts), length
            if stops and (later := bisect_right(stops, at)) < len(stops):
                stop = min(stop, stops[later])
            if (child := branch.children.get(key)) is None:
                child = branch.children[key] = Branch(keys, stop, {}, {})
            elif (end := _reach(child, memoryview(keys)[at:stop], at)) < child.end:
                below: dict[_Key, Branch] = {child.keys[end : end + TOKEN_BYTES]: child}
                child = branch.children[key] = Branch(child.keys, end, child.hints.copy(), below)
            child.hints[hint] = None
            branch = child

    def remove(self, hint: Hint) -> None:
        prompt = hint.prompt
        branch, starts = self._roots[prompt.scope], hint.starts
        if len(branch.hints) == 1:
            del self._roots[prompt.scope]
            return
        del branch.hints[hint]
        while branch.end < prompt.num_keys * TOKEN_BYTES:
            child = branch.children[key := _key(prompt.keys, branch.end, starts)]
            if len(child.hints) == 1:
                del branch.children[key]
                break
            del child.hints[hint]
            branch = child
        if len(branch.children) == 1 and branch.end:
            ((key, child),) = branch.children.items()
            if type(key) is bytes and len(child.hints) == len(branch.hints):
                branch.keys, branch.end, branch.children = child.keys, child.end, child.children

    def equal_to(self, prompt: Prompt) -> list[Hint]:
        branch, starts = self._roots.get(prompt.scope), _starts(prompt)
        while branch is not None and branch.end < prompt.num_keys * TOKEN_BYTES:
            branch = branch.children.get(_key(prompt.keys, branch.end, starts))
        wanted = prompt.tokens, prompt.media
        hints = () if branch is None else branch.hints
        return [hint for hint in hints if (hint.prompt.tokens, hint.prompt.media) == wanted]

    def along(self, run: Run) -> list[tuple[Branch, int]]:
        """The branches that may lead through the run, each with how many of its bytes they match.

        Above the run only the tokens at which prompts part are compared, so some may be false.
        """
        branch, width = self._roots.get(run.scope), self._block_bytes
        found: list[tuple[Branch, int]] = []
        path = [run]
        while (above := path[-1].parent) is not None and above.end:
            path.append(above)
        current, matched = path.pop(), run.start * width
        start, end = matched, matched + len(run.tokens)
        while branch is not None:
            if (at := branch.end) > start:
                reached = _reach(branch, memoryview(run.tokens)[matched - start :], matched)
                if reached > matched:
                    found.append((branch, reached - start))
                if (matched := reached) < at or at >= end:
                    break
            while at >= current.end * width:
                current = path.pop()
            offset = at - current.start * width
            token = bytes(current.tokens[offset : offset + TOKEN_BYTES])
            items = current.media and media_starts(current.media, 1).get(at // TOKEN_BYTES)
            branch = branch.children.get((token, items) if items else token)
        return found


def _starts(prompt: Prompt) -> _Starts:
    return {at * TOKEN_BYTES: items for at, items in media_starts(prompt.key_media, 1).items()}


def _key(keys: bytes, at: int, starts: _Starts) -> _Key:
    token = keys[at : at + TOKEN_BYTES]
    return (token, starts[at]) if at in starts else token


def _reach(branch: Branch, tokens: memoryview, at: int) -> int:
    """Up to which byte the branch has these tokens, which begin at byte `at`."""
    tokens = tokens[: branch.end - at]
    if branch.keys.startswith(tokens, at):
        return at + len(tokens)
    if not branch.keys.startswith(glance := tokens[:_FIRST_GLANCE], at):
        tokens = glance
    return at + common_tokens(tokens, branch.keys, at) * TOKEN_BYTES
