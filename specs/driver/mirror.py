"""A strict router. It shares no code with the feed, and knows only the wire format."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from kvstate import KVCacheManager, RouterFeed, Snapshot
from kvstate.model import Event, Tier, unpack_tokens
from specs.driver.failures import Check, require

STEPS_PER_FEED = 23  # then a late feed takes over, which must begin with the contents


class Content(NamedTuple):
    lora: str | None
    salt: str | None
    tokens: tuple[int, ...]  # the whole prefix


class Mirror:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._feed = RouterFeed(cache)
        self._num_steps = 0
        self._meaning: dict[int, tuple[int | None, Content]] = {}  # of every hash ever announced
        self._live: set[tuple[int, str, int]] = set()  # group, medium, hash

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        self._catch_up(snapshot)
        self._num_steps += 1
        if self._num_steps % STEPS_PER_FEED == 0 and snapshot.runs:
            self._feed.close()
            self._feed, self._live = RouterFeed(self._cache), set()
            self._catch_up(snapshot)

    def _catch_up(self, snapshot: Snapshot) -> None:
        if (batch := self._feed.drain()) is not None:
            _, messages, _ = msgpack.decode(batch)
            for message in messages:
                if message["type"] == "AllBlocksCleared":
                    self._live.clear()
                elif message["type"] == "BlockStored":
                    self._stored(message)
                else:
                    self._removed(message)
        held = Counter((group, medium, self._meaning[h][1]) for group, medium, h in self._live)
        cached = _full_blocks(snapshot)
        if held != cached:
            _need(False, "it has {} too many, and lacks {}", held - cached, cached - held)

    def _stored(self, message: dict[str, Any]) -> None:
        group, size = message.get("group_idx", 0), self._cache.layout.tokens_per_block
        hashes, tokens = message["block_hashes"], message["token_ids"]
        _need(len(tokens) == size * len(hashes) > 0, "not whole blocks: {}", message)
        parent = message["parent_block_hash"]
        _need(parent is None or parent in self._meaning, "unknown parent: {}", message)
        _need(parent is None or self._windowed(group) or self._has(group, parent), "an orphan")
        for index, block in enumerate(hashes):
            above = () if parent is None else self._meaning[parent][1].tokens
            prefix = (*above, *tokens[index * size : (index + 1) * size])
            meaning = (parent, Content(message["lora_name"], message.get("cache_salt"), prefix))
            _need(self._meaning.setdefault(block, meaning) == meaning, "{} is ambiguous", block)
            key = (group, message["medium"], block)
            _need(key not in self._live, "{} is announced twice", meaning)
            self._live.add(key)
            parent = block

    def _removed(self, message: dict[str, Any]) -> None:
        group = message.get("group_idx", 0)
        for block in message["block_hashes"]:
            key = (group, message["medium"], block)
            _need(key in self._live, "{} is removed, and is not there", key)
            self._live.remove(key)
            if not self._windowed(group) and not self._has(group, block):
                parents = {self._meaning[h][0] for g, _, h in self._live if g == group}
                _need(block not in parents, "{} is removed before its children", key)

    def _has(self, group: int, block: int) -> bool:
        return any((group, medium, block) in self._live for medium in ("GPU", "CPU"))

    def _windowed(self, group: int) -> bool:
        return self._cache.layout.groups[group].window is not None


def _full_blocks(snapshot: Snapshot) -> Counter[tuple[int, str, Content]]:
    size, prefixes = snapshot.layout.tokens_per_block, list[tuple[int, ...]]()
    blocks: Counter[tuple[int, str, Content]] = Counter()
    for run in snapshot.runs:
        above = () if run.parent is None else prefixes[run.parent]
        prefixes.append(prefix := (*above, *unpack_tokens(run.tokens)))
        medium = "GPU" if run.tier is Tier.DEVICE else "CPU"
        for end in range(len(above) + size, len(prefix) + 1, size) if run.blocks else ():
            blocks[run.group, medium, Content(run.scope.lora, run.scope.salt, prefix[:end])] += 1
    return blocks


def _need(holds: bool, detail: str, *facts: object) -> None:
    require(holds, Check.MIRROR_IS_EXACT, detail, *facts)
