"""A strict router. It shares no code with the feed, and knows only the wire format."""

from collections import Counter
from typing import Any, NamedTuple, TypeAlias, TypedDict

from msgspec import msgpack

from kvstate import KVCacheManager, Media, RouterFeed, Snapshot
from kvstate.model import Tier
from specs.driver.failures import Check, require
from specs.driver.labels import unkeyed


class Content(NamedTuple):
    lora: str | None
    salt: str | None
    tokens: tuple[int, ...]
    media_keys: tuple[tuple[str, int], ...]  # each digest in hex, and its start from the block's


Blocks: TypeAlias = Counter[tuple[int, str, Content]]  # by group and medium


class _Hashes(TypedDict, total=False):
    """A message without its tokens, which take most of the time to decode."""

    type: str
    block_hashes: list[int]
    parent_block_hash: int | None
    medium: str
    group_idx: int
    kv_cache_spec_kind: str


class StrictRouter:
    """Fails on any breach of the publisher's rules. Windows and states may have orphans."""

    def __init__(self, *, keep_contents: bool = True) -> None:
        """Without `keep_contents` it knows hashes alone, and its memory is bounded."""
        self.live: dict[tuple[int, str, int], int | None] = {}  # group, medium, hash: its parent
        self.in_store: set[tuple[int, int]] = set()  # group and hash
        self.num_clears = 0
        self._keep_contents = keep_contents
        message = dict[str, Any] if keep_contents else _Hashes
        self._decode = msgpack.Decoder(tuple[float, list[message], Any]).decode  # type: ignore[valid-type]
        self._meaning: dict[int, tuple[int | None, Content]] = {}  # of every hash ever announced
        self._windowed: set[int] = set()
        self._num_children: Counter[tuple[int, int | None]] = Counter()

    def read(self, batch: bytes | None) -> list[dict[str, Any]]:
        """Follow a batch as `RouterFeed.drain` returns it. Returns its messages."""
        messages: list[dict[str, Any]] = [] if batch is None else self._decode(batch)[1]
        _need(batch is None or messages, "a batch is empty")
        for message in messages:
            if message["type"] == "AllBlocksCleared":
                self.forget()
                self.num_clears += 1
                continue
            _need(message["block_hashes"], "no blocks: {}", message)
            paired = ("group_idx" in message) == ("kv_cache_spec_kind" in message)
            _need(paired, "half of a group's fields: {}", message)
            if message["medium"] == "STORAGE":
                self._of_store(message)
                continue
            {"BlockStored": self._stored, "BlockRemoved": self._removed}[message["type"]](message)
        return messages

    def forget(self) -> None:
        self.live.clear()
        self.in_store.clear()
        self._num_children.clear()

    def blocks(self, *, whole_prefixes: bool = False) -> Blocks:
        """What it believes to be cached, in the form of `full_blocks`."""
        blocks: Blocks = Counter()
        for group, medium, block in self.live:
            parent, content = self._meaning[block]
            tokens = content.tokens
            while whole_prefixes and group not in self._windowed and parent is not None:
                _need(parent in self._meaning, "{} has an unknown ancestor", content)
                parent, above = self._meaning[parent]
                tokens = above.tokens + tokens
            blocks[group, medium, content._replace(tokens=tokens)] += 1
        return blocks

    def _of_store(self, message: dict[str, Any]) -> None:
        """Stored and removed alternate, and a hash means what it means on the device."""
        is_stored = message["type"] == "BlockStored"
        if is_stored and self._keep_contents:
            self._learn(message)
        for block in message["block_hashes"]:
            key = message.get("group_idx", 0), block
            _need((key in self.in_store) != is_stored, "it does not alternate: {}", message)
            self.in_store ^= {key}

    def _stored(self, message: dict[str, Any]) -> None:
        group, parent = message.get("group_idx", 0), message["parent_block_hash"]
        _need(parent is None or _is_window(message) or self._has(group, parent), "an orphan")
        if _is_window(message):
            self._windowed.add(group)
        if self._keep_contents:
            self._learn(message)
        for block in message["block_hashes"]:
            key = (group, message["medium"], block)
            _need(key not in self.live, "{} is announced twice", key)
            self.live[key] = parent
            self._num_children[group, parent] += 1
            parent = block

    def _learn(self, message: dict[str, Any]) -> None:
        hashes, tokens, size = message["block_hashes"], message["token_ids"], message["block_size"]
        parent, salt = message["parent_block_hash"], message.get("cache_salt")
        extra_keys = [list(keys or ()) for keys in message.get("extra_keys", [None] * len(hashes))]
        whole = len(tokens) == size * len(hashes) and len(extra_keys) == len(hashes)
        _need(whole and message["lora_id"] is None, "it is malformed: {}", message)
        if parent is None and salt is not None:
            _need(extra_keys[0] and extra_keys[0].pop() == salt, "no salt key: {}", message)
        for index, (block, keys) in enumerate(zip(hashes, extra_keys)):
            own = tuple(tokens[index * size : (index + 1) * size])
            meaning = (parent, Content(message["lora_name"], salt, own, tuple(map(tuple, keys))))
            _need(1 << 32 <= block < 1 << 64, "{} is out of range", block)
            _need(self._meaning.setdefault(block, meaning) == meaning, "{} is ambiguous", block)
            parent = block

    def _removed(self, message: dict[str, Any]) -> None:
        group, counts = message.get("group_idx", 0), self._num_children
        for block in message["block_hashes"]:
            key = (group, message["medium"], block)
            _need(key in self.live, "{} is removed, and is not there", key)
            parent = (group, self.live.pop(key))
            counts[parent] -= 1
            if not counts[parent]:
                del counts[parent]
            in_order = (group, block) not in counts or _is_window(message)
            _need(in_order or self._has(group, block), "{} is removed before its children", key)

    def _has(self, group: int, block: int) -> bool:
        return (group, "GPU", block) in self.live or (group, "CPU", block) in self.live


def full_blocks(snapshot: Snapshot, *, whole_prefixes: bool = False) -> Blocks:
    """What a router should know. Each block has its own tokens, or those of its whole prefix.

    In a window or recurrent group it always has its own, since ancestors may be unannounced.
    """
    size, shift = snapshot.layout.tokens_per_block, snapshot.layout.kv_lookahead
    paths: list[tuple[tuple[int, ...], tuple[Media, ...]]] = []
    blocks: Blocks = Counter()
    for run in snapshot.runs:
        above, media = ((), ()) if run.parent is None else paths[run.parent]
        own, items = unkeyed(run, shift)
        prefix, media = (*above, *own), (*media, *items)
        paths.append((prefix, media))
        group = snapshot.layout.groups[run.group]
        whole = whole_prefixes and not (group.window or group.state)
        medium = "GPU" if run.tier is Tier.DEVICE else "CPU"
        last = len(prefix) - shift - size
        for start in range(run.start * size, last + 1, size) if run.blocks else ():
            overlapping = (m for m in media if m.end > start and m.start < start + size)
            keys = tuple((m.digest.hex(), m.start - start) for m in overlapping)
            tokens = prefix[0 if whole else start : start + size]
            blocks[run.group, medium, Content(run.scope.lora, run.scope.salt, tokens, keys)] += 1
    return blocks


class Mirror:
    """The driver's observer: a strict router on the cache's feed."""

    def __init__(self, cache: KVCacheManager) -> None:
        self.router = StrictRouter()
        self.messages: list[dict[str, Any]] = []  # all that it has read
        self._cache = cache
        self._feed = RouterFeed(cache)

    def follow(self, events: object, snapshot: Snapshot) -> None:
        self.messages += self.router.read(self._feed.drain())
        held = self.router.blocks(whole_prefixes=True)
        cached = full_blocks(snapshot, whole_prefixes=True)
        if held != cached:
            _need(False, "it has {} too many, and lacks {}", held - cached, cached - held)

    def restart(self, snapshot: Snapshot) -> None:
        """A late feed takes over, and must begin with the contents."""
        self._feed.close()
        self._feed = RouterFeed(self._cache)
        self.router.forget()


def _is_window(message: dict[str, Any]) -> bool:
    return message.get("kv_cache_spec_kind") in ("sliding_window", "mamba")


def _need(holds: object, detail: str, *facts: object) -> None:
    require(holds, Check.MIRROR_IS_EXACT, detail, *facts)
