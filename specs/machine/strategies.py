"""Configurations and arguments: pools and alphabets so small that sharing is the rule.

A draw costs about as much as a call, so an argument is one pick from a table, whose first entry is
the one to shrink to. Tables stay under 100 entries: in larger ranges Hypothesis mixes in constants
from whichever modules are imported, and a seed would no longer fix the runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias, TypeVar

from hypothesis import strategies as st

from kvstate import (
    AttentionGroup,
    Budget,
    CacheConfig,
    KVCacheManager,
    Media,
    PriorityRange,
    Retention,
    ReuseScope,
)
from kvstate.policies.builtin import BUILT_IN
from specs.driver import Case
from specs.driver.shadow import Prompt

T = TypeVar("T")
Arguments: TypeAlias = dict[str, Any]
UNSCOPED = ReuseScope()
LONGEST_PROMPT = 6  # blocks


def pick(*values: T) -> st.SearchStrategy[T]:
    return st.sampled_from(values)


def sometimes(values: Sequence[T], one_in: int) -> st.SearchStrategy[T | None]:
    return st.sampled_from([*[None] * (len(values) * (one_in - 1)), *values])


def _retention(start: int, end: int | None, priority: int, duration: int | None) -> Retention:
    span = PriorityRange(start=start, end=end, priority=priority, duration=duration)
    if end is None:
        return Retention(ranges=(span,))
    return Retention(ranges=(span,), decode_priority=60, decode_duration=duration)


_FULL, _WINDOWS = AttentionGroup(), [AttentionGroup(window=tokens) for tokens in (2, 3, 5, 7)]
_SETTINGS: dict[str, st.SearchStrategy[Any]] = {
    "num_blocks": pick(8, 4, 5, 6, 7, 10, 14, 3),
    "tokens_per_block": pick(2, 3, 4, 1, 2, 3, 4),
    "partial_reuse": pick(True, True, False),
    "verify": pick(True, False, False),
    "policy": pick("lru", *BUILT_IN, "interior"),
    "groups": pick(
        *[(_FULL,)] * 12,
        *[(window,) for window in _WINDOWS],
        *[(_FULL, window) for window in _WINDOWS],
        (_FULL, AttentionGroup(window=4, num_blocks=4)),
        (AttentionGroup(window=6, num_blocks=9), _FULL, _FULL),
    ),
    "host_blocks": pick(0, 0, 8, 3, 1, 5, 8),
    "pin_budget": pick(0.5, 1.0),
}
# Those of an engine that schedules ahead. Half of the runs have none of them, nor its calls.
_ENGINE_SETTINGS: dict[str, st.SearchStrategy[Any]] = {
    "stable_tables": pick(False, True, True),
    "shared_blocks": pick(False, False, True),
    "reserved_blocks": pick(0, 0, 1, 2),
    "whole_media": st.booleans(),
    "kv_lookahead": pick(0, 0, 0, 0, 1, 2),
}
_ENGINE_TERMS: list[Arguments] = [
    *({"max_reuse": count} for count in (0, 1, 2, 5)),
    *({"unnamed_tokens": count} for count in (1, 2, 4)),
    *({"loaded_tokens": count} for count in (2, 4, 6, 9)),
    *({"headroom": count} for count in (1, 2)),
    {"max_reuse": 3, "unnamed_tokens": 1, "loaded_tokens": 5, "headroom": 1},
]
# What `admit` may be given. A run uses only some of these, so that the others go deep.
OPTIONS: dict[str, st.SearchStrategy[Any]] = {
    "scope": sometimes([ReuseScope(salt="x"), ReuseScope(lora="x"), ReuseScope("x", "y")], 3),
    "media": sometimes([*product([0, 1, 2, 4], [1, 3], [b"p", b"q"])], 3),
    "chunk_tokens": sometimes([1, 2, 3, 4], 3),
    "reserve": sometimes(
        [Budget(new, width) for new in (0, 1, 3, 6) for width in (1, 2, 3)]
        + [Budget(2, 1, 1), Budget(4, 2, 2), Budget(3, 1, 1, extra_tokens=1)],
        2,
    ),
    "retention": sometimes(
        [
            _retention(*span, priority, duration)
            for span in [(0, None), (0, 3), (2, None), (3, 6)]
            for priority, duration in [*product([80, 10], [None, 1, 0]), (80, 2), (35, 1)]
        ],
        2,
    ),
    "store": sometimes([False], 5),
    "overlap": pick(*[{}, {"late": True}] * len(_ENGINE_TERMS), *_ENGINE_TERMS),
}
_BOOLEANS, _MOSTLY, _BULK = st.booleans(), pick(False, True, True, True), pick(False, False, True)
_RECENT = pick(0, 1, 2, 3, 4)
_BLOCKS_AND_TOKENS_CUT = pick((0, 0), (0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (LONGEST_PROMPT, 0))
_BLOCKS_AND_TOKENS_ADDED = pick(*product([0, 0, 1, 2, 3], [0, 1]), (0, 2), (1, 2))
TOKENS = pick(0, 1, 2)


@dataclass
class Traffic:
    """What one run's requests are made from."""

    config: CacheConfig
    options: Sequence[str]
    recent: list[Prompt] = field(default_factory=list)  # newest first

    @cached_property
    def blocks_per_group(self) -> int:
        config = self.config
        if config.num_blocks is None:
            return KVCacheManager(config).available_tokens() // config.tokens_per_block
        num_sharing = len(config.groups) if config.shared_blocks else 1
        return (config.num_blocks - config.reserved_blocks) // num_sharing

    def remember(self, tokens: Sequence[int], scope: ReuseScope, media: Sequence[Media]) -> None:
        within = tuple(item for item in media if item.end <= len(tokens))
        self.recent = [(tuple(tokens), scope, within), *self.recent[:4]]


@st.composite
def setups(draw: st.DrawFn) -> tuple[Case, list[str]]:
    """A cache, and the names of the options that its requests use."""
    settings = {name: draw(strategy) for name, strategy in _SETTINGS.items()}
    if interior := settings["policy"] == "interior":
        settings["policy"] = "lru"
    case = Case(CacheConfig(**settings), interior=interior, bulk=draw(_BULK))
    options = [name for name in OPTIONS if draw(_MOSTLY if name == "retention" else _BOOLEANS)]
    further = {name: draw(strategy) for name, strategy in _ENGINE_SETTINGS.items()}
    return case.with_settings(**further) if "overlap" in options else case, options


@st.composite
def requests(draw: st.DrawFn, names: Sequence[str] = tuple(OPTIONS)) -> Arguments:
    """The head of a recent prompt with a new tail, and options from among `names`."""
    traffic: Traffic = draw(_MACHINE).traffic
    size, (head, scope, media) = traffic.config.tokens_per_block, _recent(draw)
    cut, added = (
        blocks * size + tokens
        for blocks, tokens in (draw(_BLOCKS_AND_TOKENS_CUT), draw(_BLOCKS_AND_TOKENS_ADDED))
    )
    longest = min(LONGEST_PROMPT, traffic.blocks_per_group) * size + (not cut)  # can be too long
    head, tail = head[: max(0, len(head) - cut)], [draw(TOKENS), *[0] * added]
    tokens = [*head, *tail[: added if head else added + 1]][:longest]
    # Unused options are drawn too, so that shrinking one away leaves the later draws in place.
    drawn = {name: draw(OPTIONS[name]) for name in names}
    options = {name: drawn[name] for name in traffic.options if drawn.get(name) is not None}
    media = tuple(item for item in media if item.end <= len(tokens))
    if "media" in options:
        start, length, digest = options.pop("media")
        start = min(start, len(tokens) - 1)
        item = Media(start, min(start + length, len(tokens)), digest)
        media = (*(other for other in media if other.end <= start), item)
    terms = options.pop("overlap", {})
    return {"tokens": tokens, **identity(scope, media), **options, **terms}


@st.composite
def recent_prompts(draw: st.DrawFn) -> Arguments:
    tokens, scope, media = _recent(draw)
    return {"tokens": list(tokens), **identity(scope, media)}


def _recent(draw: st.DrawFn) -> Prompt:
    recent: list[Prompt] = draw(_MACHINE).traffic.recent or [((), UNSCOPED, ())]
    return recent[draw(_RECENT) % len(recent)]


def identity(scope: ReuseScope, media: Sequence[Media]) -> Arguments:
    """The arguments that tell equal tokens apart, without those that are the default."""
    arguments: Arguments = {} if scope == UNSCOPED else {"scope": scope}
    return arguments | ({"media": tuple(media)} if media else {})


_MACHINE = st.runner()
