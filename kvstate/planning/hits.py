"""Finding what a prompt can reuse."""

from msgspec import Struct

from kvstate.errors import InvalidArgument
from kvstate.model.terms import TOKEN_BYTES, Blocks, Tier
from kvstate.planning.prompt import Prompt
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import best_partial, media_starts, walk
from kvstate.state.tree import DEVICE, HOST


class Hit(Struct, gc=False):
    num_tokens: int
    paths: list[list[Run]]  # by group; the last run has the partly matching block, if there is one
    num_matched: int = 0  # with a recurrent group: what the attention groups alone could serve


class GroupHit(Struct, gc=False):
    """The blocks that one group gives to a hit. The counts leave out a partly matching block."""

    first: int
    end: int  # the index after its whole blocks
    stretches: list[tuple[int, Blocks, Tier]]  # start, blocks and tier, in order
    num_idle: int = 0  # on the device
    num_on_host: int = 0
    partial: Run | None = None  # the run with a partly matching block or a state, which is copied
    stop: int = 0  # in an admission: the length that the table will have

    @property
    def whole_blocks(self) -> list[Blocks]:
        return [blocks[: self.end - start] for start, blocks, _ in self.stretches]


class Lookup:
    """A prompt and its hit, as `lookup` returns it. `admit` takes it in place of tokens.

    It holds no block. If the cache changes, it finds the hit anew when it is next asked.
    """

    __slots__ = ("_found", "_prompt", "_state")

    def __init__(self, state: LiveState, prompt: Prompt) -> None:
        self._state, self._prompt = state, prompt
        self._found = state.last_event, find_hit(state, prompt, prompt.reusable)

    @property
    def num_tokens(self) -> int:
        """How many tokens `admit` would reuse."""
        return self._current().num_tokens

    @property
    def num_host_tokens(self) -> int:
        """How many of those need a block that must first come back from the host."""
        hit, size = self._current(), self._state.size
        on_host = {
            index
            for group in self._state.groups
            for start, blocks, tier in group_hit(group, hit).stretches
            if tier is HOST
            for index in range(start, start + len(blocks))
        }
        return sum(min(size, hit.num_tokens - index * size) for index in on_host)

    def _current(self) -> Hit:
        found_at, hit = self._found
        if found_at != (now := self._state.last_event):
            hit = find_hit(self._state, self._prompt, self._prompt.reusable)
            self._found = now, hit  # in one step, and stale if another thread's command overlapped
        return hit

    def __repr__(self) -> str:
        return f"<Lookup of {self._prompt.length} tokens>"


def prompt_in(lookup: Lookup, state: LiveState) -> Prompt:
    if lookup._state is not state:
        raise InvalidArgument("the lookup was made by another cache; use that one")
    return lookup._prompt


def hit_in(lookup: Lookup) -> Hit:
    return lookup._current()


def num_written_tokens(lookup: Lookup) -> int:
    """The lookup's hit if it may not rely on a step that is only scheduled."""
    prompt = lookup._prompt
    return find_hit(lookup._state, prompt, prompt.reusable, written_only=True).num_tokens


def find_hit(
    state: LiveState,
    prompt: Prompt,
    limit: int,
    *,
    whole_blocks: bool = False,
    written_only: bool = False,
) -> Hit:
    """The longest hit within the first `limit` tokens."""
    partial = state.layout.partial_reuse and not whole_blocks
    longest = _longest if state.recurrent is None else _longest_with_state
    hit = longest(state, prompt, limit, partial, written_only)
    for item in reversed(prompt.key_media) if state.layout.whole_media else ():
        if item.start < hit.num_tokens < item.end:
            hit = longest(state, prompt, item.start, partial, written_only)
    return hit


def group_hit(group: Group, hit: Hit, first: int | None = None) -> GroupHit:
    """The group's blocks of the hit, from the first that it needs or else from index `first`."""
    size, num_tokens = group.size, hit.num_tokens
    if first is None:
        first = group.kind.first_needed(num_tokens)
    if first * size >= num_tokens:
        return GroupHit(first, first, [])
    whole, end, path = num_tokens // size, -(-num_tokens // size), hit.paths[group.index]
    if group.space.has_states:
        whole = first
    stretches: list[tuple[int, Blocks, Tier]] = []
    num_idle = num_on_host = 0
    for run in path:
        if run.end <= first:
            continue
        assert run.tier is not None
        start = run.start if run.start > first else first
        num_whole = (run.end if run.end < whole else whole) - start
        blocks = run.blocks[start - run.start : end - run.start]
        if stretches and stretches[-1][2] is run.tier:
            stretches[-1][1].extend(blocks)
        else:
            stretches.append((start, blocks, run.tier))
        if run.tier is not DEVICE:
            num_on_host += num_whole
        elif not run.holders:
            num_idle += num_whole
    partial = path[-1] if whole < end else None
    return GroupHit(first, whole, stretches, num_idle, num_on_host, partial)


def _longest_with_state(
    state: LiveState, prompt: Prompt, limit: int, partial: bool, written_only: bool
) -> Hit:
    """A state cannot be rewound, so the hit ends exactly where one was saved."""
    assert state.recurrent is not None
    hit = _longest(state, prompt, limit, partial, written_only)
    matched = hit.num_tokens
    for length, run in state.recurrent.states_on(
        prompt.scope, prompt.keys, prompt.key_media, matched
    ):
        if length < hit.num_tokens:
            hit = _longest(state, prompt, length, partial, written_only)
        if length == hit.num_tokens:
            return Hit(length, [*hit.paths, [run]], matched)
    return Hit(0, [[] for _ in state.groups], matched)


def _longest(
    state: LiveState, prompt: Prompt, limit: int, partial: bool, written_only: bool
) -> Hit:
    size, keys, groups = state.size, prompt.keys, state.attention
    starts = media_starts(prompt.key_media, size) if prompt.key_media else {}
    depth, paths, roots = limit // size, [], []
    for group in groups:
        root = group.tree.roots.get(prompt.scope)
        if root is None:
            return Hit(0, [[] for _ in groups])
        path, depth = walk(root, keys, depth, starts, size * TOKEN_BYTES)
        if written_only:
            depth = min([depth, *(run.start for run in path if not run.written)])
        paths.append(path)
        roots.append(root)
    if len(paths) > 1 or state.moving_groups or written_only:
        depth = _valid_for_all(groups, paths, depth)
    start = depth * size
    if not partial:
        return Hit(start, paths)
    end = min(limit, starts[depth][0].start if depth in starts else start + size)
    if end == start:
        return Hit(start, paths)
    sources = []
    for root, path in zip(roots, paths):
        wanted = keys[start * TOKEN_BYTES : end * TOKEN_BYTES]
        count, source = best_partial(path[-1] if path else root, depth, wanted, size * TOKEN_BYTES)
        if not count:
            return Hit(start, paths)
        end = start + count
        sources.append(source)
    for path, source in zip(paths, sources):
        if not path or path[-1] is not source:
            path.append(source)
    return Hit(end, paths)


def _valid_for_all(groups: list[Group], paths: list[list[Run]], depth: int) -> int:
    """Shorten the hit, and its paths, until no group lacks a block that it needs."""
    settled = False
    while not settled:
        settled = True
        for group, path in zip(groups, paths):
            for run in reversed(path):
                if run.end <= group.kind.first_needed(depth * group.size):
                    break
                if run.tier is None and run.start < depth:
                    depth, settled = run.start, False
            while path and path[-1].start >= depth:
                path.pop()
    return depth
