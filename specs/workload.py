"""Random configurations and steps: pools and alphabets so small that sharing is the rule.

A test that needs some traffic observes one of these:

    workload = Workload(seed, light=True, log=path)  # or config=..., without=["media"]
    workload.driver.cache.subscribe(sink)
    workload.on_step = lambda driver, step: ...
    workload.run(100)

With `overlapped=True` it also draws the settings and makes the calls of an engine that schedules
ahead: slots before tokens, steps that share unwritten blocks, stable tables, shared ids and so on.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from kvstate import AttentionGroup, Budget, CacheConfig, Media, PriorityRange, Retention, ReuseScope
from kvstate.policies.builtin import BUILT_IN
from specs.driver import Case, Driver, Step
from specs.driver.control import MISTAKES
from specs.driver.shadow import Prompt

SCOPES = (ReuseScope(), ReuseScope(salt="x"), ReuseScope(lora="x"), ReuseScope("x", "y"))
FEATURES = ("scopes", "media", "retention", "reserve", "chunks")
MOST_SEQUENCES = 6
_ENGINE_TERMS: dict[str, list[Any]] = {
    "late": [True],
    "max_reuse": [0, 1, 2, 4, 5],
    "unnamed_tokens": [1, 2, 4],
    "loaded_tokens": [1, 3, 4, 6, 9],
    "headroom": [1, 2],
}


def draw_setup(random: Random) -> Case:
    full = AttentionGroup()
    window = AttentionGroup(window=random.randint(2, 7), num_blocks=random.choice([None, 4, 9]))
    policy = random.choice(["lru", *BUILT_IN, "interior"])
    config = CacheConfig(
        num_blocks=random.randint(3, 14),
        tokens_per_block=random.choice([2, 3, 1, 4]),
        partial_reuse=random.choice([True, True, False]),
        verify=random.choice([False, False, True]),
        policy="lru" if policy == "interior" else policy,
        groups=random.choice([[full]] * 3 + [[full, window], [window], [window, full, full]]),
        host_blocks=random.choice([0, 0, 1, 3, 8]),
        pin_budget=random.choice([0.5, 1.0]),
    )
    return Case(config, interior=policy == "interior", bulk=random.choice([False, False, True]))


def draw_engine_settings(random: Random, setup: Case) -> Case:
    settings = {
        "stable_tables": random.random() < 0.5,
        "shared_blocks": random.random() < 0.4,
        "reserved_blocks": random.choice([0, 0, 1, 2]),
        "whole_media": random.random() < 0.4,
        "kv_lookahead": random.choice([0, 0, 0, 1, 2]),
    }
    return setup.with_settings(**settings)


class Workload:
    """Plays random steps on one driver, and remembers them."""

    def __init__(
        self,
        seed: int,
        config: CacheConfig | None = None,
        *,
        without: Collection[str] = (),
        overlapped: bool = False,
        **options: Any,
    ) -> None:
        """`without` names `FEATURES` to leave out. The options are the driver's."""
        self.random = Random(seed)
        self.overlapped = overlapped
        self._setup = self.draw() if config is None else Case(config)
        self.driver = self._setup.start(**options)
        self.steps: list[Step] = []
        self.known: list[Prompt] = []
        self.on_step: Callable[[Driver, Step], None] = lambda driver, step: None
        # Half of the runs leave each feature out, so that the others go deep.
        self.features = {name for name in FEATURES if self.chance(2) and name not in without}

    def draw(self) -> Case:
        setup = draw_setup(self.random)
        return draw_engine_settings(self.random, setup) if self.overlapped else setup

    def moves(self, family: str) -> Sequence[Callable[[Any], None]]:
        return FAMILIES[family]

    def run(self, num_moves: int) -> None:
        mix = _MIX + self.random.choice([["disturb"], ["branch", "decode"], ["disturb", "retain"]])
        mix += ["overlap"] * 7 * self.overlapped
        for _ in range(num_moves):
            self.play(self.random.choice(mix))

    def case(self) -> Case:
        return replace(self._setup, steps=tuple(self.steps))

    def do(self, command: str, **arguments: Any) -> None:
        self.steps.append(step := Step(command, arguments))
        self.driver.step(command, **arguments)
        self.on_step(self.driver, step)

    def play(self, family: str) -> None:
        """One move, which is one step or a few that belong together."""
        move = self.random.choice(self.moves(family))
        if not self.driver.sequences and move not in _NEED_NO_SEQUENCE:
            move = type(self).admit
        elif len(self.driver.sequences) >= MOST_SEQUENCES and move in _ADD_SEQUENCES:
            move = Workload.release
        move(self)

    def chance(self, one_in: int) -> bool:
        return self.random.randint(1, one_in) == one_in

    def uses(self, feature: str, one_in: int) -> bool:
        return feature in self.features and self.chance(one_in)

    def tokens(self, count: int) -> list[int]:
        bits = self.random.getrandbits(2 * count) if count else 0
        return [(0, 0, 1, 2)[bits >> 2 * index & 3] for index in range(count)]

    def sequence(self) -> int:
        return self.random.randrange(len(self.driver.sequences))

    def batch(self) -> list[int]:
        """One request's beams, or a stretch of all sequences."""
        sequences, first = self.driver.sequences, self.sequence()
        if (promise := sequences[first].promise) is not None and not self.chance(4):
            return [index for index, other in enumerate(sequences) if other.promise is promise]
        return [*range(first, len(sequences)), *range(self.random.randint(0, first))]

    def prompt(self, least_new: int = 0) -> Prompt:
        """Mostly the head of something seen before, with a new tail."""
        random, size = self.random, self.driver.layout.tokens_per_block
        head, scope, media = random.choice([*self.known[-5:], ((), SCOPES[0], ())])
        head = head[: len(head) - random.choice([0, 0, 1, 2, size + 1, len(head)])]
        tokens = (*head, *self.tokens(random.randint(0, 2 * size + 1 if head else 4 * size)))
        tokens = tokens[: 6 * size] or (0,) * least_new
        if self.uses("scopes", 3):
            scope = random.choice(SCOPES)
        media = tuple(item for item in media if item.end <= len(tokens))
        if tokens and self.uses("media", 3):
            start = random.randrange(len(tokens))
            item = Media(start, min(start + 2, len(tokens)), random.choice([b"p", b"q"]))
            media = (*(other for other in media if other.end <= start), item)
        return tokens, scope, media

    def prompt_arguments(self, name: str, least_new: int = 1) -> dict[str, Any]:
        tokens, scope, media = self.prompt(least_new)
        arguments: dict[str, Any] = {name: list(tokens)}
        arguments |= {"scope": scope} if scope != SCOPES[0] else {}
        return arguments | ({"media": media} if media else {})

    def retention(self) -> Retention:
        random, start = self.random, self.random.randint(0, 4)
        span = PriorityRange(
            start=start,
            end=random.choice([None, start + 3]),
            priority=random.choice([80, 10, 35]),
            duration=random.choice([None, 1, 0, 2]),
        )
        decode = random.choice([{}, {"decode_priority": 60, "decode_duration": 1}])
        return Retention(ranges=[span], **decode)

    def admit(self, **given: Any) -> None:
        random, arguments = self.random, self.prompt_arguments("tokens")
        if self.uses("chunks", 3):
            arguments["chunk_tokens"] = random.randint(1, 4)
        if self.uses("reserve", 2):
            sizes = (random.randint(0, 6), random.randint(1, 3), random.choice([0, 0, 1, 2]))
            arguments["reserve"] = Budget(*sizes, extra_tokens=int(self.chance(5)))
        if self.uses("retention", 2):
            arguments["retention"] = self.retention()
        if self.chance(10):
            arguments["store"] = False
        for name, values in _ENGINE_TERMS.items() if self.overlapped else ():
            if self.chance(2 if name == "late" else 8):
                arguments[name] = random.choice(values)
        if "tokens" in given:
            arguments.pop("media", None)
        arguments |= given
        scope, media = arguments.get("scope", SCOPES[0]), arguments.get("media", ())
        self._remember(((*arguments["tokens"],), scope, media))
        self.do("admit", **arguments)

    def prefill(self) -> None:
        self.admit()
        if not self.driver.refused:
            self.do("commit", sequence=len(self.driver.sequences) - 1)

    def run_request(self) -> None:
        self.prefill()
        if not self.driver.refused:
            self.do("release", sequence=len(self.driver.sequences) - 1)

    def commit(self) -> None:
        self.do("commit", sequence=self.sequence())

    def commit_part(self) -> None:
        index = self.sequence()
        length = len(self.driver.sequences[index].labels)
        self.do("commit", sequence=index, num_tokens=self.random.randint(0, length))

    def load(self) -> None:
        index = self.random.choice([len(self.driver.sequences) - 1, self.sequence()])
        length = len(self.driver.sequences[index].labels) - self.random.choice([0, 0, 1])
        self.do("load", sequence=index, num_tokens=max(0, length))

    def release(self) -> None:
        shadow = self.driver.sequences[index := self.sequence()]
        media = tuple(item for item in shadow.media if item.end <= len(shadow.tokens))
        self._remember((tuple(shadow.tokens), shadow.scope, media))
        self.do("release_twice" if self.chance(8) else "release", sequence=index)

    def decode(self) -> None:
        """Steps on one batch, as the fast path of `append` expects, with a surprise between."""
        batch, commits = self.batch(), not self.chance(3)
        for _ in range(self.random.randint(1, 4)):
            if commits:
                self.do("commit_all", batch=batch)
            self.do("append", batch=batch, tokens=self.tokens(len(batch)))
            if self.chance(4):
                self.random.choice(_KEEP_INDICES)(self)

    def extend(self) -> None:
        """The next chunk of the prompt, or drafts."""
        shadow = self.driver.sequences[index := self.sequence()]
        count, done = self.random.randint(0, 4), len(shadow.tokens)
        tokens = list(shadow.prompt[done : done + count]) or self.tokens(count)
        self.do("extend", sequence=index, tokens=tokens)

    def truncate(self) -> None:
        shadow = self.driver.sequences[index := self.sequence()]
        length = self.random.randint(shadow.shortest, shadow.length)
        keep = {"keep_blocks": True} if self.overlapped and self.chance(2) else {}
        self.do("truncate", sequence=index, length=length, **keep)

    def grow(self) -> None:
        self.do("grow", batch=self.batch(), count=self.random.choice([1, 1, 1, 0, 2, 4]))

    def resolve(self) -> None:
        sequences = self.driver.sequences
        if batch := [index for index in self.batch() if sequences[index].num_unnamed]:
            count = self.random.randint(1, min(sequences[index].num_unnamed for index in batch))
            self.do("resolve", batch=batch, tokens=self.tokens(count * len(batch)))

    def schedule(self) -> None:
        index = self.sequence()
        most = len(self.driver.sequences[index].labels)
        count = self.random.choice([None, None, self.random.randint(0, most)])
        self.do("schedule", sequence=index, num_tokens=count)

    def share_a_step(self) -> None:
        """Requests with much in common are admitted, and some of them scheduled."""
        for _ in range(self.random.randint(1, 3)):
            self.admit(late=True)
            self.known = self.known[-1:] * 5
            if not self.driver.refused and not self.chance(4):
                self.do("schedule", sequence=len(self.driver.sequences) - 1)

    def retract(self) -> None:
        self.do("retract", sequence=self.sequence())

    def skip_ahead(self) -> None:
        """Often after another request has overtaken it."""
        if self.chance(2):
            self.admit(chunk_tokens=self.random.randint(1, 4))
        if not (sequences := self.driver.sequences):
            return
        shadow = sequences[index := self.random.choice([len(sequences) - 1, self.sequence()])]
        self.do("commit", sequence=index)
        if shadow.prompt and self.chance(2):
            self.admit(tokens=list(shadow.prompt), scope=shadow.scope, media=shadow.media)
            if not self.driver.refused:
                self.do(self.random.choice(["commit", "schedule"]), sequence=len(sequences) - 1)
        self.do("skip_ahead", sequence=index)

    def look_up(self) -> None:
        """A lookup that has gone stale by the time of its admission."""
        arguments = {"scope": SCOPES[0], "media": (), **self.prompt_arguments("tokens")}
        arguments["max_reuse"] = self.random.choice([None, None, 3])
        self.do("lookup", **arguments)
        self.play(self.random.choice(["arrive", "advance", "disturb"]))
        self.admit(**arguments, looked_up=True)

    def fork(self) -> None:
        self.do("fork", sequence=self.sequence())

    def reorder(self) -> None:
        batch = self.batch()
        parents = [self.random.randrange(len(batch)) for _ in range(self.random.randint(1, 3))]
        self.do("reorder", batch=batch, parents=parents)

    def warm_up(self) -> None:
        random, driver = self.random, self.driver
        width, drafts, short = random.randint(1, 3), random.randint(0, 3), random.randint(0, 1)
        self.do("expire")
        before, shape = len(driver.sequences), {"beam_width": width, "drafts": drafts}
        self.do("add_dummies", lengths=[1] * short, excess=random.choice([0, 1, -3]), **shape)
        while len(driver.sequences) > before and not self.chance(8):
            self.do("release", sequence=len(driver.sequences) - 1)

    def pin(self) -> None:
        duration = self.random.choice([None, 1, 0])
        if self.chance(4):
            self.do("pin_prompts", prompts=[list(self.prompt(1)[0])], duration=duration)
        else:
            self.do("pin", **self.prompt_arguments("tokens"), duration=duration)

    def hold(self) -> None:
        self.do("hold", sequence=self.sequence())

    def let_go(self) -> None:
        holders = [("unpin", self.driver.pins), ("release_hold", self.driver.holds)]
        for command, shadows in holders:
            if shadows:
                self.do(command, index=self.random.randrange(len(shadows)))

    def tick(self) -> None:
        self.do("rejoin" if self.chance(4) else "tick")

    def release_subtree(self) -> None:
        arguments = self.prompt_arguments("prefix", 0)
        if "media" not in arguments:
            del arguments["prefix"][self.random.randint(0, 8) :]
        self.do("release_subtree", **arguments)

    def release_scopes(self) -> None:
        self.do("release_scopes", **self.random.choice([{"lora": "x"}, {"salt": "x"}]))

    def clear(self) -> None:
        self.do(self.random.choice(["clear", "drain"]))

    def mistake(self) -> None:
        self.do("mistake", sequence=self.sequence(), kind=self.random.choice(list(MISTAKES)))

    def _remember(self, prompt: Prompt) -> None:
        self.known = [*self.known[-4:], prompt]


W = Workload
FAMILIES: dict[str, list[Callable[[Workload], None]]] = {
    "arrive": [W.run_request, W.run_request, W.prefill, W.admit, W.admit],
    "advance": [W.commit, W.commit_part, W.load, W.extend, W.release, W.release, W.release],
    "decode": [W.decode, W.decode, W.extend, W.truncate, W.release],
    "branch": [W.fork, W.fork, W.reorder, W.truncate, W.decode],
    "overlap": [
        *(W.share_a_step, W.share_a_step, W.schedule, W.retract, W.skip_ahead, W.look_up),
        *(W.grow, W.resolve, W.resolve, W.commit, W.truncate, W.release),
    ],
    "retain": [W.pin, W.pin, W.hold, W.let_go, W.let_go, W.tick, W.tick],
    "disturb": [*[W.release_subtree] * 3, W.release_scopes, W.clear, W.warm_up, W.mistake],
}
_NEED_NO_SEQUENCE = {
    *(W.run_request, W.prefill, W.pin, W.let_go, W.tick),
    *(W.release_subtree, W.release_scopes, W.clear, W.warm_up, W.share_a_step, W.look_up),
}
_ADD_SEQUENCES = {W.run_request, W.prefill, W.admit, W.fork, W.reorder, W.warm_up}
_ADD_SEQUENCES |= {W.share_a_step, W.skip_ahead, W.look_up}
_KEEP_INDICES = [W.pin, W.hold, W.fork, W.admit, W.truncate, W.extend, W.commit_part, W.let_go]
_MIX = ["arrive"] * 4 + ["advance"] * 4 + ["decode", "decode", "branch", "retain", "retain"]
