"""A worker with the habits of vLLM, SGLang and their offload layers, which knows what it holds.

It shares no code with the mirror. A block is named by everything that its hash would cover.
"""

from collections import Counter
from dataclasses import dataclass
from math import lcm
from typing import NamedTuple

from kvstate import Media, ReuseScope


class Request(NamedTuple):
    tokens: tuple[int, ...]
    scope: ReuseScope
    image: Media | None


class Layers(NamedTuple):
    kind: str
    block_size: int
    window: int | None = None


@dataclass(frozen=True)
class Habits:
    groups: tuple[Layers, ...]
    lookahead: str | None  # "pairs" as SGLang's EAGLE, or "field" as vLLM's
    reports: str | None  # of hits: "marked" or "unmarked"
    offload: str  # "blocks", "bare blocks", "placeholders", "chunks" or "silent chunks"
    chunk_blocks: int
    skips: bool  # window and recurrent groups keep only what the last boundary needs
    partial_entries: bool


class Engine:
    def __init__(self, habits):
        self.habits, self.events = habits, []
        self.step = lcm(*(group.block_size for group in habits.groups))
        self.device = Counter()  # (group, name) -> copies
        self.host = {}  # (group, name of a chunk's end) -> (its first token, hashes as announced)
        self._hashes = {}

    def hit(self, request, *, on_host=True):
        """The longest prefix that the worker could skip."""
        return max(
            end
            for end in range(self._usable(request) + 1)
            if not end
            or all(self._serves(g, request, end, on_host) for g in range(len(self.habits.groups)))
        )

    def serve(self, request, *, computes_again):
        """With `computes_again`, a twin request was scheduled before the hit was cached."""
        hit = 0 if computes_again else self.hit(request, on_host=False)
        for index, group in enumerate(self.habits.groups):
            size, usable = group.block_size, self._usable(request)
            listed = -(-hit // size) * size
            if hit and self.habits.reports and listed <= usable:
                mark = {"origin": "REUSED"} if self.habits.reports == "marked" else {}
                self._announce(index, request, 0, range(size, listed + 1, size), size, **mark)
        for index, group in enumerate(self.habits.groups):
            size = group.block_size
            start, last = hit // size * size, usable // size * size
            ends = range(start + size, last + 1, size)
            if self.habits.skips and group.kind != "full_attention":
                boundary = last // self.step * self.step
                ends = [e for e in ends if self._first_needed(group, boundary) < e <= boundary]
            self.device.update((index, self._name(request, end)) for end in ends)
            self._announce(index, request, start, ends, size, last=last)
            if self.habits.partial_entries and last < usable > hit:
                self.device[index, self._name(request, usable)] += 1
                self._announce(index, request, usable - 1, [usable], 1)

    def evict(self, choice):
        if self.device:
            index, name = key = list(self.device)[choice % len(self.device)]
            self.device -= Counter([key])
            self._remove(index, [self._hash(name)], "GPU")

    def offload(self, request, index, number):
        index, style = index % len(self.habits.groups), self.habits.offload
        group = self.habits.groups[index]
        size = group.block_size
        start, end = (n * size * self.habits.chunk_blocks for n in (number, number + 1))
        key = (index, self._name(request, end))
        if end > self._usable(request) or key in self.host:
            return
        more = {"medium": "cpu" if style == "silent chunks" else "CPU"}
        if style == "placeholders" or group.kind != "full_attention":
            more |= {"token_ids": [], "block_size": 0, "parent_block_hash": None}
            more |= {"kv_cache_spec_kind": None, "kv_cache_spec_sliding_window": None}
            size = end - start
        elif "chunks" in style:
            size = end - start
        if style == "bare blocks" or "token_ids" in more:
            more |= {"extra_keys": None, "lookahead_token_ids": None}
        self._announce(index, request, start, range(start + size, end + 1, size), size, **more)
        self.host[key] = (start, self.events[-1]["block_hashes"])

    def evict_from_host(self, choice):
        if self.host:
            key = list(self.host)[choice % len(self.host)]
            _, hashes = self.host.pop(key)
            if self.habits.offload != "silent chunks":
                self._remove(key[0], hashes, "CPU")

    def clear(self):
        self.device.clear()
        self.host.clear()
        self.events.append({"type": "AllBlocksCleared"})

    def _usable(self, request):
        return len(request.tokens) - bool(self.habits.lookahead)

    def _first_needed(self, group, end):
        return {"full_attention": 0, "mamba": end - 1}.get(
            group.kind, end + 1 - (group.window or 0)
        )

    def _serves(self, index, request, end, on_host):
        group, held = self.habits.groups[index], set()
        if end % self.step:
            has_entry = self.habits.partial_entries and self.device[index, self._name(request, end)]
            if not has_entry or group.kind == "mamba":
                return has_entry
            end -= end % self.step
        for stop in range(group.block_size, self._usable(request) + 1, group.block_size):
            key = (index, self._name(request, stop))
            starts = [stop - group.block_size] * (key in self.device)
            starts += [self.host[key][0]] if on_host and key in self.host else []
            if starts:
                held.update(range(stop - 1 if group.kind == "mamba" else min(starts), stop))
        return held.issuperset(range(max(0, self._first_needed(group, end)), end))

    def _name(self, request, end):
        image, unit = request.image, min(group.block_size for group in self.habits.groups)
        seen = end + bool(self.habits.lookahead)
        shown = image and image.start < seen and (image.start, -(-min(image.end, end) // unit))
        tokens = request.tokens[:seen]
        return request.scope, tokens, (shown and (image.digest, *shown)) or None

    def _hash(self, name):
        return self._hashes.setdefault(name, len(self._hashes) + 1)

    def _extra_keys(self, request, start, end):
        image, (lora, salt) = request.image, (request.scope.lora, request.scope.salt)
        keys = [lora] * bool(lora)
        if image and image.start < end + bool(self.habits.lookahead) and start < image.end:
            keys.append((image.digest.hex(), image.start - start))
        return keys + [salt] * bool(salt and not start) or None

    def _announce(self, index, request, start, ends, size, last=None, **more):
        group, last = self.habits.groups[index], ends[-1] if last is None else last
        if last <= start:
            return
        tokens = request.tokens[start:last]
        event = {
            "type": "BlockStored",
            "block_hashes": [self._hash(self._name(request, end)) for end in ends],
            "parent_block_hash": self._hash(self._name(request, start)) if start else None,
            "token_ids": tokens,
            "block_size": size,
            "medium": "GPU",
            "lora_name": request.scope.lora,
            "extra_keys": [self._extra_keys(request, end - size, end) for end in ends],
            "group_idx": index,
            "kv_cache_spec_kind": group.kind,
            "kv_cache_spec_sliding_window": group.window,
        }
        if self.habits.lookahead == "pairs":
            event["token_ids"] = list(zip(tokens, request.tokens[start + 1 :]))
        elif self.habits.lookahead:
            event["lookahead_token_ids"] = [request.tokens[end : end + 1] for end in ends]
        self.events.append(event | more)

    def _remove(self, index, hashes, medium):
        event = {"block_hashes": hashes, "medium": medium, "group_idx": index}
        self.events.append({"type": "BlockRemoved", **event})
