"""One worker's blocks, as its events tell them."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from math import inf, lcm
from typing import Final

from kvstate.model.terms import TOKEN_BYTES
from kvstate.router.follow.groups import DEVICE_MEDIUM, Certainty, Group, Match, MirroredTier, Span
from kvstate.router.follow.prefixes import Keys, Position, Prompt, chain_keys, chain_tokens
from kvstate.router.wire.decoding import BlockRemoved, BlockStored

MAX_DOUBTFUL_BLOCKS: Final = 200_000
MIN_REMEMBERED_BLOCKS: Final = 4096


class Positions:
    """The prefix that each of an engine's hashes stands for, in every group and on every tier."""

    def __init__(self) -> None:
        self.of: dict[int, Position] = {}
        self.lookahead = 0  # the tokens past a block's end that its hash covers, as with EAGLE
        self._handles: dict[int, tuple[int, ...]] = {}  # by lookup key; a tier may hash otherwise
        self._ends: list[int] = []  # every one that has occurred, in order

    def put(self, handle: int, position: Position) -> None:
        self.forget(handle)
        self.of[handle], key = position, position.lookup_key
        self._handles[key] = (*self._handles.get(key, ()), handle)
        at = bisect_left(self._ends, position.end)
        if at == len(self._ends) or self._ends[at] != position.end:
            self._ends.insert(at, position.end)

    def forget(self, handle: int) -> None:
        if (position := self.of.pop(handle, None)) is not None:
            handles = self._handles.pop(position.lookup_key)
            if len(handles) > 1:
                self._handles[position.lookup_key] = tuple(h for h in handles if h != handle)

    def matches(self, keys: Keys, widest_gap: float = inf) -> list[Match]:
        """The known prefixes of a prompt, shortest first, up to the first gap that is too wide."""
        found: list[Match] = []
        ahead, last = keys[self.lookahead :].data, 0
        for end in self._ends:
            if end >= len(ahead) or end - last > widest_gap:
                break
            for handle in self._handles.get(ahead[end], ()):
                found.append((last := end, handle))
        return found


class BlockIndex:
    """`store` and `remove` return what is wrong with the event, or None."""

    def __init__(self, reports_hits: bool | None) -> None:
        self._reports_hits = reports_hits
        self._groups: dict[int, Group] = {}
        self._is_vllm = False  # whose device always sends extra keys, and offload layers do not
        self.clear()

    def clear(self) -> None:
        self._positions = Positions()
        self._removed: deque[int] = deque()  # an offload layer may name these later, by hash alone
        self._num_groups = 0  # if the worker states it
        self._states_lengths = False
        for group in self._groups.values():
            group.clear()

    @property
    def num_blocks(self) -> int:
        return sum(len(tier.copies) for tier in self._tiers())

    def most_in(self, medium: str) -> int:
        """The number of distinct blocks in the fullest group."""
        return max((len(t.copies) for t in self._tiers() if t.medium == medium), default=0)

    def why_unplaced(self) -> str | None:
        """Why some block might belong to any prompt. Full groups tell the others' prefixes."""
        full = [group for group in self._groups.values() if group.is_full]
        tiers = (tier for group in full or self._groups.values() for tier in group.tiers.values())
        return next((reason for tier in tiers for reason in tier.unplaced.values()), None)

    def store(self, event: BlockStored) -> str | None:
        group = self._group_of(event)
        tier = group.tier(event)
        group.describe(event, tier)
        tokens = chain_tokens(event)
        keys, reason = self._place(event, tokens, tier)
        is_report = self._is_report(event, tokens, keys, tier)
        size = max(0, event.block_size)
        if tier.medium != DEVICE_MEDIUM or size >= group.block_size:
            tier.block_sizes.add(size)
            tier.unplaced.update((h, reason) for h in event.hashes if h not in self._positions.of)
        if self._is_vllm and tier.medium != DEVICE_MEDIUM and len(event.hashes) > 1:
            tier.chunk_tokens = max(tier.chunk_tokens, event.num_tokens)
        if group.is_recurrent and tokens and len(event.hashes) == 1:
            tier.last_tokens[event.hashes[0]] = tokens[: size * TOKEN_BYTES]
        if is_report is False:
            tier.copies.update(event.hashes)
            tier.sizes.update((h, max(size, tier.sizes.get(h, 0))) for h in event.hashes)
            return None
        self._take_report(event, group, tier, is_sure=bool(is_report))
        if len(tier.doubtful_copies) > MAX_DOUBTFUL_BLOCKS:
            self._drop_doubts(tier)
            return "too many stores may only have reported hits; add it with reports_hits"
        return None

    def remove(self, event: BlockRemoved) -> str | None:
        group, problem = self._groups.get(event.group or 0) or Group(), None
        tier = group.tier(event)
        tier.reports_removals = True
        for handle in event.hashes:
            if handle in tier.sizes:
                tier.remove(handle)
                self._removed.append(handle)
            elif not (self._reports_hits and tier.medium == DEVICE_MEDIUM):
                problem = f"block {handle} was removed but never stored"
        self._forget_old_positions()
        return problem

    def overlap(self, prompt: Prompt) -> tuple[int, bool]:
        """How many tokens lie in whole blocks that every group can serve, and if that is exact."""
        groups = self._groups.values()
        if not groups or len(groups) < self._num_groups:
            return 0, True
        keys = prompt.keys(self._alignment(), self._states_lengths)
        matches = self._positions.matches(keys, self._widest_gap())
        likely = self._longest(matches, Certainty.LIKELY)
        if self._may_misread(prompt) or (likely and max(self._groups) >= len(groups)):
            return likely, False
        if any(group.leaves_doubt(is_alone=len(groups) == 1) for group in groups):
            bounds = (self._longest(matches, c) for c in (Certainty.SURELY, Certainty.POSSIBLY))
            if any(bound != likely for bound in bounds):
                return likely, False
        reach = (matches[-1][0] if matches else 0) + self._alignment()
        return likely, not self._may_have_state(prompt.tokens, likely, reach)

    def _tiers(self) -> Iterator[MirroredTier]:
        return (tier for group in self._groups.values() for tier in group.tiers.values())

    def _alignment(self) -> int:
        return lcm(*(group.block_size or 1 for group in self._groups.values()))

    def _block_sizes(self) -> set[int]:
        return set().union(*(tier.block_sizes for tier in self._tiers()))

    def _has_several_sizes(self) -> bool:
        return len(self._block_sizes()) > 1

    def _widest_gap(self) -> float:
        """A full group needs every token, so a hit ends where no block could bridge a gap."""
        sizes, groups = self._block_sizes(), self._groups.values()
        needs_all = any(g.is_full and (g.kind or len(groups) == 1) for g in groups)
        return max(sizes, default=0) if needs_all and 0 not in sizes else inf

    def _group_of(self, event: BlockStored) -> Group:
        """The event's group. Those of an earlier process go, once this one says what it has."""
        is_lone = event.group is None and event.medium in (None, DEVICE_MEDIUM)
        if count := event.num_groups or int(is_lone):
            self._num_groups = count
            self._groups = {i: g for i, g in self._groups.items() if i < count or g.is_current}
        index = event.group or 0
        return self._groups.get(index) or self._groups.setdefault(index, Group())

    def _place(
        self, event: BlockStored, tokens: bytes | None, tier: MirroredTier
    ) -> tuple[Keys | None, str]:
        """Learn which prefixes the event's hashes stand for. Says why some may stay unknown."""
        positions = self._positions
        if not event.num_tokens:
            return None, "blocks were stored without tokens, and none were announced for them"
        lookahead = len(tokens or b"") // TOKEN_BYTES - event.num_tokens
        if tokens is None or (lookahead != positions.lookahead and positions.of):
            return None, "a stored event's tokens do not make up its blocks"
        parent = None if event.parent is None else positions.of.get(event.parent)
        if event.parent is not None and parent is None:
            return None, f"blocks were stored below {event.parent}, which is not known"
        positions.lookahead = lookahead
        self._states_lengths |= event.media_lengths is not None
        if parent is None and tier.medium == DEVICE_MEDIUM:
            self._is_vllm = bool(event.extra_keys) and not (event.salt or self._states_lengths)
        is_bare = self._is_vllm and tier.medium != DEVICE_MEDIUM and not event.extra_keys
        keys, size = chain_keys(event, tokens, parent), event.block_size
        end = 0 if parent is None else parent.end
        own, ahead = keys[size::size].tolist(), keys[size + lookahead :: size].tolist()
        for handle, key, lookup_key in zip(event.hashes, own, ahead):
            end += size
            if not (is_bare and handle in positions.of):
                positions.put(handle, Position(end, key, lookup_key))
                tier.omits_keys |= is_bare
        for other in self._tiers():
            for handle in event.hashes if other.unplaced else ():
                other.unplaced.pop(handle, None)
        return keys, ""

    def _is_report(
        self, event: BlockStored, tokens: bytes | None, keys: Keys | None, tier: MirroredTier
    ) -> bool | None:
        """Whether the event only tells of a hit, and so has no removal to match. None: perhaps.

        vLLM lists a hit from its first block on, in the same form as a prefix that it computed.
        """
        if event.origin is not None:
            return event.origin == "REUSED"
        if self._reports_hits is False or event.parent is not None or not tokens or keys is None:
            return False
        length = event.num_tokens
        could_hit = self._may_have_state(tokens, length - event.block_size, length) or (
            event.hashes[-1] in tier.sizes
            and self._longest(self._positions.matches(keys), Certainty.POSSIBLY) >= length
        )
        return self._reports_hits if could_hit else False

    def _take_report(
        self, event: BlockStored, group: Group, tier: MirroredTier, *, is_sure: bool
    ) -> None:
        """Copy or report, what the hit needs is there. A report also lists what it does not."""
        size, length = event.block_size, event.num_tokens
        needed = group.first_needed(length, Certainty.POSSIBLY, is_alone=len(self._groups) == 1)
        is_whole = not any(other.last_tokens for other in self._tiers())  # else it may end early
        for number, handle in enumerate(event.hashes, 1):
            is_there = number * size > needed and (is_whole or number * size < length)
            if is_there and handle not in tier.copies:
                tier.copies[handle] = 1
            elif not is_sure:
                tier.doubtful_copies[handle] += 1
            elif handle not in tier.sizes:
                tier.unplaced.pop(handle, None)
                tier.last_tokens.pop(handle, None)
                self._removed.append(handle)
                continue
            tier.sizes[handle] = size

    def _drop_doubts(self, tier: MirroredTier) -> None:
        doubted = [handle for handle in tier.doubtful_copies if handle not in tier.copies]
        tier.doubtful_copies.clear()
        for handle in doubted:
            tier.remove(handle)
        self._removed.extend(doubted)

    def _forget_old_positions(self) -> None:
        for _ in range(len(self._removed) - max(MIN_REMEMBERED_BLOCKS, self.num_blocks)):
            handle = self._removed.popleft()
            if not any(handle in tier.sizes for tier in self._tiers()):
                self._positions.forget(handle)

    def _longest(self, matches: Sequence[Match], certainty: Certainty) -> int:
        step, is_alone = self._alignment(), len(self._groups) == 1
        length = matches[-1][0] // step * step if matches else 0
        is_generous = certainty is Certainty.POSSIBLY
        held: list[tuple[Group, list[Span]]] = [
            (group, group.spans(matches, certainty))
            for group in self._groups.values()
            if not (is_generous and self._may_have_more(group))
        ]
        before = None
        while length != before:
            before = length
            for group, spans in held:
                while length:
                    while spans and spans[-1][0] >= length:
                        spans.pop()
                    start, end = spans[-1] if spans else (0, 0)
                    needed = group.first_needed(length, certainty, is_alone=is_alone)
                    if needed >= length or (start <= needed and length <= end):
                        break
                    length = end // step * step if end < length else length - step
        return length

    def _may_have_more(self, group: Group) -> bool:
        """With one block size, a block that no full group has told of is part of no hit."""
        return any(tier.unplaced for tier in group.tiers.values()) and self._has_several_sizes()

    def _may_misread(self, prompt: Prompt) -> bool:
        """Whether blocks of the prompt may have been announced in a form that has other keys."""
        if prompt.media and (self._positions.lookahead or self._has_several_sizes()):
            return True
        is_marked = bool(prompt.media) or prompt.scope.salt is not None
        return is_marked and any(tier.omits_keys for tier in self._tiers())

    def _may_have_state(self, tokens: bytes, after: int, until: int) -> bool:
        """Whether a recurrent state might end inside a block. Only its last tokens are told."""
        step = self._alignment()
        endings = set().union(*(tier.last_tokens.values() for tier in self._tiers()))
        return any(
            tokens[(end - size) * TOKEN_BYTES : end * TOKEN_BYTES] in endings
            for size in {len(ending) // TOKEN_BYTES for ending in endings}
            if size < step
            for end in range(after + size, min(until, len(tokens) // TOKEN_BYTES) + 1, size)
        )
