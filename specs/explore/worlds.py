"""The bounds of the search: tiny caches, each with a menu of commands."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvstate import AttentionGroup, Budget, CacheConfig, Media, PriorityRange, Retention, ReuseScope
from specs.driver import Driver, Step
from specs.driver.shadow import Prompt
from specs.hybrids import groups_of, in_chunks

Arguments = dict[str, Any]


@dataclass(frozen=True)
class World:
    name: str
    about: str
    config: CacheConfig
    requests: tuple[Arguments, ...]  # for `admit`
    commands: str  # those on offer beside admit, commit and release
    depths: tuple[int | None, int | None]  # quick and long; None: until no new state is found
    fixed: tuple[Step, ...] = ()  # on offer in every state
    most_sequences: int = 2
    most_tokens: int = 6  # in a sequence that grows
    interior: bool = False

    @property
    def probes(self) -> list[Prompt]:
        """Each prompt, with one token more so that all of it may hit."""
        prompts = [
            ((*r["tokens"], 0), r.get("scope", ReuseScope()), r.get("media", ()))
            for r in self.requests
        ]
        return list(dict.fromkeys(prompts))

    def steps(self, driver: Driver) -> Iterator[Step]:
        if len(driver.sequences) < self.most_sequences:
            yield from (Step("admit", request) for request in self.requests)
        yield from (step for step in self.fixed if _is_worthwhile(driver, step))
        offered = {"commit", "release", *self.commands.split()}
        for step in self._on_holders(driver):
            if ("draft" if "draft" in step.arguments else step.command) in offered:
                yield step

    def _on_holders(self, driver: Driver) -> Iterator[Step]:
        sequences, everyone = driver.sequences, list(range(len(driver.sequences)))
        for index, shadow in enumerate(sequences):
            this, length, ready = {"sequence": index}, shadow.length, len(shadow.labels)
            yield Step("release", this)
            if shadow.num_committed < ready:
                yield Step("commit", this)
                yield Step("load", this | {"num_tokens": ready})
            if shadow.num_committed < ready - 1:
                yield Step("commit", this | {"num_tokens": ready - 1})
            if max(shadow.num_committed, shadow.num_scheduled) < ready:
                yield Step("schedule", this)
            if shadow.is_scheduled:
                yield Step("retract", this)
            if shadow.num_committed == length < len(shadow.prompt):
                yield Step("skip_ahead", this)
            if shadow.shortest < length:
                yield Step("truncate", this | {"length": length - 1})
            if shadow.num_unnamed:
                yield Step("resolve", {"batch": [index], "tokens": [1]})
            if length < self.most_tokens:
                yield Step("append", {"batch": [index], "tokens": [1]})
                yield Step("grow", {"batch": [index]})
            if length + 1 < self.most_tokens:
                yield Step("extend", this | {"tokens": shadow.prompt[length:][:2] or (0, 1)})
                yield Step("extend", this | {"tokens": (0, 1), "draft": True})
            if len(sequences) < self.most_sequences:
                yield Step("fork", this)
            if not driver.holds:
                yield Step("hold", this)
        if len(sequences) > 1:
            if max(shadow.length for shadow in sequences) < self.most_tokens:
                yield Step("append", {"batch": everyone, "tokens": [i % 2 for i in everyone]})
            if any(shadow.num_committed < len(shadow.labels) for shadow in sequences):
                yield Step("commit_all", {"batch": everyone})
            yield Step("reorder", {"batch": everyone, "parents": [everyone[-1]] * 2})
        yield from (Step("unpin", {"index": index}) for index in range(len(driver.pins)))
        yield from (Step("release_hold", {"index": index}) for index in range(len(driver.holds)))


def _is_worthwhile(driver: Driver, step: Step) -> bool:
    """Keeps the world finite, and spares it steps that have nothing to act on."""
    match step.command:
        case "pin":
            return bool(driver.runs) and not driver.pins
        case "add_dummies":
            return not driver.sequences
        case "prefetch" | "spoil":
            return bool(driver.outside.sound)
        case "resize":
            return bool(step.arguments["chunks"] != driver.model.num_chunks)
        case "set_quota":
            floor = driver.floors.get(step.arguments["salt"])  # each is set and removed once
            return floor is None if "floor" in step.arguments else bool(floor)
        case "expect" | "cancel":
            return bool(driver.waiting) == (step.command == "cancel")
        case "tick" | "expire":
            timed = any(run.duration is not None for run, _, _ in driver.runs)
            timed |= bool(driver.floors.get("x") and driver.runs)
            return timed or any(pin.deadline is not None for pin in driver.pins)
    return bool(driver.runs or driver.sequences)


def _cache(num_blocks: int, **settings: Any) -> CacheConfig:
    """The driver runs the model, so the manager need not."""
    settings = {"tokens_per_block": 2, "pin_budget": 1} | settings
    return CacheConfig(num_blocks=num_blocks, verify=False, **settings)


def _arena(mix: str, chunks: int, **sizes: int) -> CacheConfig:
    groups = groups_of(mix, 2)
    return in_chunks(chunks, **sizes, tokens_per_block=2, pin_budget=1, verify=False, groups=groups)


def _asks(*prompts: str, **options: Any) -> tuple[Arguments, ...]:
    return tuple({"tokens": [*map(int, prompt)], **options} for prompt in prompts)


def _keep(priority: int, duration: float | None = None) -> Retention:
    return Retention(ranges=(PriorityRange(priority=priority, duration=duration),))


def _do(command: str, **arguments: Any) -> Step:
    return Step(command, arguments)


SALTED, ADAPTED = ReuseScope(salt="x"), ReuseScope(lora="x")
FULL, WINDOW = AttentionGroup(), AttentionGroup(window=2)

WORLDS = (
    World(
        "closed",
        "whole blocks; every state at any depth",
        _cache(3, partial_reuse=False),
        _asks("000", "0011", "11"),
        "append",
        (None, None),
        fixed=(_do("clear"), _do("release_subtree", prefix=[0, 0, 1])),
        most_tokens=4,
    ),
    World(
        "partial",
        "reuse down to the token, drafts",
        _cache(4),
        _asks("0", "000", "001", "01", "00110", "0010", "10"),
        "append extend truncate",
        (4, 6),
        fixed=(_do("release_subtree", prefix=[0, 0, 1]),),
    ),
    World(
        "scopes",
        "salts, adapters, media, `store=False`, drops",
        _cache(4),
        (
            *_asks("000", "0011"),
            *_asks("000", scope=SALTED),
            *_asks("000", scope=ADAPTED),
            *_asks("000", media=(Media(1, 2, b"p"),)),
            *_asks("000", media=(Media(1, 2, b"q"),)),
            *_asks("0001", store=False),
        ),
        "append",
        (4, 7),
        fixed=(_do("clear"), _do("release_scopes", salt="x"), _do("release_subtree", prefix=[0])),
    ),
    World(
        "forks",
        "beams, copy on write, transfers' holds",
        _cache(5),
        _asks("0", "001", "0011"),
        "append truncate fork reorder commit_all hold release_hold",
        (4, 6),
        fixed=(_do("clear"),),
        most_sequences=3,
    ),
    World(
        "window",
        "a full group and a window of 2",
        _cache(5, groups=(FULL, AttentionGroup(window=2, num_blocks=3))),
        (*_asks("000", "00110", "0010", "11"), *_asks("0011001", chunk_tokens=2)),
        "append extend fork",
        (4, 6),
        fixed=(_do("release_subtree", prefix=[0, 0, 1]),),
        most_tokens=8,
    ),
    World(
        "host",
        "a host tier, priorities, pins, deadlines",
        _cache(3, host_blocks=2),
        (
            *_asks("001", "00110", "111"),
            *_asks("0011", retention=_keep(80, 1)),
            *_asks("10", retention=_keep(10)),
        ),
        "append unpin",
        (5, 7),
        fixed=(
            *(_do("pin", tokens=[0, 0, 1], duration=1), _do("tick"), _do("expire")),
            _do("release_subtree", prefix=[0, 0]),
        ),
    ),
    World(
        "window-host",
        "a window alone, with a host tier",
        _cache(3, groups=(WINDOW,), host_blocks=2),
        _asks("001", "00110", "0010", "111", "1"),
        "append extend unpin",
        (5, 7),
        fixed=(_do("pin", tokens=[0, 0, 1, 1]),),
        most_tokens=8,
    ),
    World(
        "load",
        "KV copied in without the blocks behind a window",
        _cache(5, groups=(WINDOW,), host_blocks=1),
        _asks("001", "00110", "001101", "0010", "111"),
        "load append fork",
        (4, 5),
        most_tokens=7,
    ),
    World(
        "reserve",
        "reservations and dummies, with a window",
        _cache(5, groups=(FULL, WINDOW)),
        (
            *_asks("001", "11"),
            *_asks("001", reserve=Budget(2, beam_width=2)),
            *_asks("00110", reserve=Budget(1, draft_tokens=1), chunk_tokens=2),
        ),
        "append extend truncate fork commit_all hold release_hold",
        (3, 6),
        fixed=tuple(_do("add_dummies", lengths=[n], beam_width=2, drafts=1) for n in (3, 4, 6)),
        most_sequences=3,
        most_tokens=7,
    ),
    World(
        "interior",
        "a policy that names interior runs; one token a block",
        _cache(4, tokens_per_block=1, host_blocks=1),
        _asks("00", "001", "01", "0100", "1", "11"),
        "append",
        (5, 6),
        most_tokens=4,
        interior=True,
    ),
    World(
        "step",
        "sharing within a step, retracting, skipping ahead",
        _cache(5),
        (*_asks("001", "00110", late=True), *_asks("00110", chunk_tokens=1, late=True)),
        "schedule retract skip_ahead",
        (5, 7),
        fixed=(_do("clear"),),
        most_sequences=3,
    ),
    World(
        "stable",
        "stable tables, slots before tokens, a reserved id",
        _cache(6, stable_tables=True, reserved_blocks=1),
        _asks("00", "001"),
        "grow resolve truncate fork",
        (5, 7),
        most_tokens=4,
    ),
    World(
        "shared",
        "a full group and a window in one space of ids; loaded tokens",
        _cache(9, groups=(FULL, WINDOW), shared_blocks=True, stable_tables=True),
        (*_asks("001", "0011", late=True), *_asks("00110", loaded_tokens=4)),
        "schedule retract append",
        (4, 6),
    ),
    World(
        "lookahead",
        "KV that depends on the next token; whole media",
        _cache(4, kv_lookahead=1, whole_media=True),
        (*_asks("000", "0001", "0011"), *_asks("0001", media=(Media(2, 4, b"p"),))),
        "append truncate schedule retract",
        (4, 6),
        most_tokens=5,
    ),
    World(
        "arena",
        "a full group and a sparse window in one budget, with a host; resizing",
        _arena("f1 w2", 4, host=2),
        (*_asks("0", "110"), *_asks("0011001", chunk_tokens=2, exact_chunk=True)),
        "extend",
        (5, 7),
        fixed=(_do("resize", chunks=2), _do("resize", chunks=4)),
        most_tokens=8,
    ),
    World(
        "states",
        "a recurrent group in one budget; checkpoints, beams, drafts",
        _arena("f1 s2", 5),
        (*_asks("001", "0011"), *_asks("0", reserve=Budget(1, draft_tokens=1))),
        "append draft truncate fork",
        (4, 6),
        fixed=(_do("resize", chunks=3),),
    ),
    World(
        "store",
        "a full group and a window with a store; saves, loads, damage, losses and drops",
        _cache(3, groups=(FULL, WINDOW)),
        _asks("001", "11111"),
        "",
        (7, 11),
        fixed=(
            _do("save", tokens=[0, 0, 1]),
            _do("prefetch", tokens=[0, 0, 1, 0]),
            _do("release_subtree", prefix=[0]),
            _do("spoil", which=0, how="flip"),
            _do("spoil", which=3, how="lose"),
            _do("clear"),
        ),
    ),
    World(
        "states-host",
        "two states on the device and one on the host; pins, holds, loaded tokens",
        _cache(4, host_blocks=1, groups=groups_of("f1 s1", 2, num_blocks=2)),
        (*_asks("0", "001", "11"), *_asks("001", loaded_tokens=2)),
        "append hold release_hold unpin",
        (4, 6),
        fixed=(_do("pin", tokens=[0, 0]),),
        most_tokens=4,
    ),
    World(
        "sharing",
        "two tenants' floors, a lapse, a limit and a quota's end; a waiting request",
        _cache(4, partial_reuse=False),
        (*_asks("00", "0011", scope=SALTED), *_asks("11", "110000")),
        "append",
        (5, 8),
        fixed=(
            _do("set_quota", salt="x", floor=2, limit=4, lapse_after=1),
            _do("set_quota", salt="x"),
            _do("set_quota", salt=None, floor=6),
            _do("expect", tokens=[1, 1, 0, 0, 0, 0]),
            _do("cancel", index=0),
            _do("tick"),
        ),
    ),
)
