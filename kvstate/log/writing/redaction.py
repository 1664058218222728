"""Pseudonyms for tokens, salts and media digests, under keys that are never written down.

A token goes through a permutation chosen by its scope and by all the tokens before it. So two
prompts share a prefix of pseudonyms exactly as long as their real one, which is all that the
reference model looks at, while a word has unrelated pseudonyms in different places and cannot be
found by counting. The history before a token is summed up in 64 bits, which are kept for each
cached block, since an event has only the tokens from its own first block on.
"""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from kvstate.log.writing.cipher import TokenCipher, Words
from kvstate.model import events as ev
from kvstate.model.quotas import Quota, by_salt
from kvstate.model.snapshot import Piece, RunView, Snapshot, add_canonical_runs
from kvstate.model.terms import TOKEN_BYTES, Blocks, Layout, Media, ReuseScope, block_list


class Redactor:
    """Must see every event since `Created`, or since the last snapshot that it was given."""

    def __init__(self, layout: Layout) -> None:
        self._block_size = layout.tokens_per_block
        self._key = secrets.token_bytes(32)
        self._cipher = TokenCipher()
        # By group and block: the history before the block's first token, and after its last.
        self._histories = [np.zeros((group.num_ids, 2), np.uint64) for group in layout.groups]
        self._bridged = np.uint64(0)  # the history where the last `Bridged` ended

    def event(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.Admitted | ev.Rematched | ev.Bridged | ev.StoreEvent):
            tokens, histories = self._tokens(event.tokens, 0, self._root(event.scope))
            self._bridged = histories[-1]
        elif isinstance(event, ev.Checkpointed):
            tokens, histories = self._tokens(event.tokens, 0, self._root(event.scope))
            last_start = (len(histories) - 2) // self._block_size * self._block_size
            self._remember(event.group, block_list([event.target]), histories[last_start:])
        elif isinstance(event, ev.Stored | ev.Deduplicated | ev.Advanced | ev.Moved):
            tokens = self._cached_tokens(event)
        elif isinstance(event, ev.QuotaSet):
            return replace(event, quota=self._quota(event.quota))
        else:
            known = self._histories[event.group]
            if isinstance(event, ev.Promoted):
                known[event.blocks] = known[event.cached]
            elif isinstance(event, ev.Relocated):
                known[event.targets] = known[event.blocks]
            return event
        hidden = replace(event, tokens=tokens, media=self._media(event.media))
        if isinstance(event, ev.Deduplicated | ev.Advanced):
            return hidden
        return replace(hidden, scope=self._scope(event.scope))

    def snapshot(self, snapshot: Snapshot, plain_runs: Iterable[RunView]) -> Snapshot:
        runs: list[RunView] = []
        ends: list[np.uint64] = []
        for run in plain_runs:
            history = self._root(run.scope) if run.parent is None else ends[run.parent]
            tokens, histories = self._tokens(run.tokens, run.start, history)
            ends.append(histories[-1])
            if run.blocks:
                self._remember(run.group, run.blocks, histories)
            scope, media = self._scope(run.scope), self._media(run.media)
            runs.append(replace(run, scope=scope, tokens=tokens, media=media))
        sequences = (replace(view, scope=self._scope(view.scope)) for view in snapshot.sequences)
        return replace(
            snapshot,
            runs=_canonical(runs, snapshot.layout),
            sequences=tuple(sequences),
            quotas=by_salt(map(self._quota, snapshot.quotas)),
        )

    def _cached_tokens(self, event: ev.Stored | ev.Deduplicated | ev.Advanced | ev.Moved) -> bytes:
        known = self._histories[event.group]
        if isinstance(event, ev.Deduplicated | ev.Advanced):
            history, blocks = known[event.cached[0], 0], event.cached
        elif isinstance(event, ev.Moved):
            history, blocks = known[event.blocks[0], 0], event.targets
        elif event.parent is None:
            history = self._bridged if event.start else self._root(event.scope)
            blocks = event.blocks
        else:
            history, blocks = known[event.parent, 1], event.blocks
        tokens, histories = self._tokens(event.tokens, event.start, history)
        self._remember(event.group, blocks, histories)
        return tokens

    def _remember(self, group: int, blocks: Blocks, histories: Words) -> None:
        edges = np.minimum(np.arange(len(blocks) + 1) * self._block_size, len(histories) - 1)
        ids = np.frombuffer(blocks, np.int32)
        self._histories[group][ids, 0] = histories[edges[:-1]]
        self._histories[group][ids, 1] = histories[edges[1:]]

    def _tokens(self, packed: bytes, start: int, history: np.uint64) -> tuple[bytes, Words]:
        """The pseudonyms, and the history before each token and after the last."""
        tokens = np.frombuffer(packed, np.uint32)
        first = start * self._block_size
        placed = np.arange(first, first + len(tokens), dtype=np.uint64) << np.uint64(32) | tokens
        histories = np.empty(len(tokens) + 1, np.uint64)
        histories[0], histories[1:] = history, self._cipher.fingerprints(placed)
        np.cumsum(histories, out=histories)
        return self._cipher.permute(tokens, histories[:-1]).tobytes(), histories

    def _root(self, scope: ReuseScope) -> np.uint64:
        digest = self._digest(b"root", json.dumps([scope.lora, scope.salt]).encode())
        return np.uint64(int.from_bytes(digest[:8], "little"))

    def _scope(self, scope: ReuseScope) -> ReuseScope:
        if scope.salt is None:
            return scope
        return ReuseScope(scope.lora, self._digest(b"salt", scope.salt.encode()).hex())

    def _quota(self, quota: Quota) -> Quota:
        return replace(quota, salt=self._scope(ReuseScope(salt=quota.salt)).salt)

    def _media(self, media: Sequence[Media]) -> tuple[Media, ...]:
        return tuple(Media(m.start, m.end, self._digest(b"media", m.digest)) for m in media)

    def _digest(self, purpose: bytes, secret: bytes) -> bytes:
        return hashlib.blake2b(secret, digest_size=16, key=self._key, person=purpose).digest()


def _canonical(runs: list[RunView], layout: Layout) -> tuple[RunView, ...]:
    """The same runs in a snapshot's order, which goes by tokens and salts."""
    children: dict[int | tuple[int, ReuseScope], list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        children[(run.group, run.scope) if run.parent is None else run.parent].append(index)
    roots = [place for place in children if isinstance(place, tuple)]

    def piece_of(index: int | tuple[int, ReuseScope]) -> Piece:
        assert isinstance(index, int)
        return Piece(*(getattr(runs[index], name) for name in Piece._fields))

    ordered: list[RunView] = []
    block_bytes = layout.tokens_per_block * TOKEN_BYTES
    for group in range(len(layout.groups)):
        own: list[tuple[ReuseScope, int | tuple[int, ReuseScope]]]
        own = [(root[1], root) for root in roots if root[0] == group]
        add_canonical_runs(ordered, group, block_bytes, own, children.__getitem__, piece_of)
    return tuple(ordered)
