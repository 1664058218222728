"""A rule for each command of the manager.

The invariants are the driver's checks, which follow every call. A few rules make several calls that
engines make together, since deep states would be rare otherwise; each shrinks to its first call.

To add a command: write its step in `specs/driver`, list that in `steps.py`, and give it a rule
here or in `overlap.py`. `Coverage` fails the suite while a step has no rule.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    MultipleResults,
    consumes,
    multiple,
    precondition,
    rule,
)

from specs.driver import room
from specs.driver.control import MISTAKES
from specs.driver.shadow import Shadow
from specs.machine.base import (
    DrivenMachine,
    has_blocks,
    has_cached,
    has_deadlines,
    has_few_holds,
    has_room,
    has_scopes,
    has_sequences,
    has_windows,
    is_in_use,
    overlaps,
)
from specs.machine.strategies import (
    TOKENS,
    UNSCOPED,
    Arguments,
    identity,
    pick,
    recent_prompts,
    requests,
)

Holders: TypeAlias = MultipleResults[Shadow]

sequences: Bundle[Shadow] = Bundle("sequences")
pins: Bundle[Shadow] = Bundle("pins")  # also those that have expired or were dropped
holds: Bundle[Shadow] = Bundle("holds")

REQUESTS, PREFIXES = requests(), requests(["scope", "media"])
COMPANY = pick("alone", "beams", "all", "all")  # who shares a batch with a sequence
MOMENTS = pick(None, "decode", "decode", "race", "race")
DURATIONS = pick(None, 1, 0)
FEW = pick(0, 1, 2, 3, 4)


@st.composite
def ending_beams(draw: st.DrawFn) -> list[Shadow]:
    count = min(draw(pick(1, 2, 3)), len(draw(st.runner()).driver.sequences))
    return [draw(consumes(sequences)) for _ in range(count)]


class EverydayRules(DrivenMachine):
    @rule()
    def abstain(self) -> None:
        """Hypothesis cannot delete a rule with many draws, but can turn it into its first one."""

    # Arriving and leaving.

    @precondition(has_room)
    @rule(target=sequences, request=REQUESTS)
    def admit(self, request: Arguments) -> Holders:
        return multiple(*self.arrive(request))

    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS)
    def prefill(self, request: Arguments) -> Holders:
        return multiple(*self.arrive(request, "commit"))

    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS)
    def admit_twins(self, request: Arguments) -> Holders:
        """Two requests compute one prompt at once, and the second is done first."""
        return multiple(*self.arrive(request), *self.arrive(request, "commit"))

    @precondition(has_blocks)
    @rule(request=REQUESTS)
    def sample_twice(self, request: Arguments) -> None:
        """A request forks before its prefill, and another computes its prompt first."""
        before = self.driver.sequences[:]
        for sequence in self.arrive(request):
            self.amid("race", sequence, "fork")
        for beam in added(self.driver.sequences, before):
            self.release(beam, False)

    @precondition(has_blocks)
    @rule(request=REQUESTS)
    def serve(self, request: Arguments) -> None:
        self.arrive(request, "commit", "release")

    @precondition(has_blocks)
    @rule(batch=st.lists(REQUESTS, min_size=1, max_size=4))
    def serve_each(self, batch: list[Arguments]) -> None:
        for request in batch:
            self.serve(request)

    @precondition(has_blocks)
    @rule(request=REQUESTS, excess=pick(0, -3))
    def serve_again(self, request: Arguments, excess: int) -> None:
        """A prompt comes back, with no options, after a warm-up has pushed it off the device."""
        for sequence in self.arrive(request, "commit", "release"):
            self.add_dummy_sequences(1, 0, (), excess, False)
            self.serve(prompt_of(sequence))

    @precondition(has_blocks)
    @rule(prompt=recent_prompts(), cut=pick(1, 2, 0), excess=pick(0, 0, 1))
    def serve_to_the_brim(self, prompt: Arguments, cut: int, excess: int) -> None:
        """A prompt leaves a cached one near its end, and needs about every available block."""
        blocks = room.most_blocks(self.driver, 1) + excess
        head = prompt["tokens"][: len(prompt["tokens"]) - cut]
        length = max(blocks * self.driver.layout.tokens_per_block, len(head) + 2)
        self.serve(prompt | {"tokens": head + [1] * (length - len(head))})

    @rule(sequence=consumes(sequences), twice=pick(False, False, False, True))
    def release(self, sequence: Shadow, twice: bool) -> None:
        self.traffic.remember(sequence.tokens, sequence.scope, sequence.media)
        if not self.on(sequence, "release_twice" if twice else "release"):  # it has followers
            self.on(sequence, "retract" if twice else "commit")
            self.on(sequence, "release")

    @rule(sequence=consumes(sequences))
    def finish(self, sequence: Shadow) -> None:
        self.on(sequence, "commit")
        self.release(sequence, False)

    # Computing.

    @rule(sequence=sequences, unwritten=pick(0, 0, 1, 2, 3))
    def commit(self, sequence: Shadow, unwritten: int) -> None:
        part = {"num_tokens": max(0, len(sequence.labels) - unwritten)} if unwritten else {}
        self.on(sequence, "commit", **part)

    @rule(sequence=sequences, unwritten=pick(0, 0, 1))
    def commit_within_windows(self, sequence: Shadow, unwritten: int) -> None:
        self.on(sequence, "load", num_tokens=max(0, len(sequence.labels) - unwritten))

    @precondition(has_blocks)
    @precondition(has_windows)
    @rule(target=sequences, request=REQUESTS)
    def receive(self, request: Arguments) -> Holders:
        """A prompt's KV is copied in, without the blocks behind its windows."""
        admitted = self.arrive(request)
        for sequence in admitted:
            self.commit_within_windows(sequence, 0)
        return multiple(*admitted)

    @rule(sequence=sequences, company=COMPANY)
    def commit_all(self, sequence: Shadow, company: str) -> None:
        self.together(sequence, company, "commit_all")

    @rule(sequence=sequences, company=COMPANY, tokens=st.tuples(TOKENS, TOKENS))
    def append(self, sequence: Shadow, company: str, tokens: Sequence[int]) -> None:
        rows = range(len(self.batch(sequence, company)))
        self.together(sequence, company, "append", tokens=[tokens[row % 2] for row in rows])

    @rule(sequence=sequences, company=COMPANY, steps=pick(1, 2, 3, 4), token=TOKENS)
    def decode(self, sequence: Shadow, company: str, steps: int, token: int) -> None:
        for _ in range(steps):
            self.commit_all(sequence, company)
            self.append(sequence, company, (0, token))

    @rule(sequence=sequences, count=FEW, token=TOKENS)
    def extend(self, sequence: Shadow, count: int, token: int) -> None:
        """With the next chunk of the prompt, or with drafts."""
        chunk = sequence.prompt[len(sequence.tokens) :][:count]
        self.on(sequence, "extend", tokens=list(chunk) or [token] * count)

    @rule(sequence=sequences, count=FEW, keep=st.booleans())
    def truncate(self, sequence: Shadow, count: int, keep: bool) -> None:
        length = max(sequence.shortest, sequence.length - count)
        self.on(sequence, "truncate", length=length, keep_blocks=keep and overlaps(self))

    # Sharing.

    def amid(self, moment: str | None, sequence: Shadow, command: str, /, **arguments: Any) -> None:
        """Make a call at a delicate moment in the life of a sequence."""
        if moment == "decode":  # between two steps, where `append` takes its shortcut
            self.append(sequence, "alone", (0, 0))
        if command in ("fork", "hold"):
            self.on(sequence, command)
        else:
            self.do(command, **arguments)
        if moment == "decode":
            self.append(sequence, "alone", (0, 0))
        elif moment == "race":  # before its commit, which another request gets ahead of
            self.serve(prompt_of(sequence))
            self.commit(sequence, 0)

    @precondition(has_room)
    @rule(target=sequences, sequence=sequences, moment=MOMENTS)
    def fork(self, sequence: Shadow, moment: str | None) -> Holders:
        before = self.driver.sequences[:]
        self.amid(moment, sequence, "fork")
        return added(self.driver.sequences, before)

    @precondition(has_room)
    @precondition(has_sequences)
    @rule(target=sequences, beams=ending_beams(), parents=st.lists(FEW, min_size=1, max_size=3))
    def reorder(self, beams: list[Shadow], parents: list[int]) -> Holders:
        others = [other for other in self.driver.sequences if other not in beams]
        if batch := [index for index, s in enumerate(self.driver.sequences) if s in beams]:
            self.do("reorder", batch=batch, parents=[parent % len(batch) for parent in parents])
        return added(self.driver.sequences, others)

    @precondition(has_few_holds)
    @rule(target=holds, sequence=sequences, moment=MOMENTS)
    def hold(self, sequence: Shadow, moment: str | None) -> Holders:
        before = self.driver.holds[:]
        self.amid(moment, sequence, "hold")
        return added(self.driver.holds, before)

    @rule(hold=consumes(holds))
    def release_hold(self, hold: Shadow) -> None:
        self.do("release_hold", index=self.driver.holds.index(hold))

    @precondition(has_cached)
    @rule(target=pins, prefix=PREFIXES, duration=DURATIONS)
    def pin(self, prefix: Arguments, duration: int | None) -> Holders:
        before = self.driver.pins[:]
        self.do("pin", **prefix, duration=duration)
        return added(self.driver.pins, before)

    @precondition(has_cached)
    @rule(target=pins, sequence=sequences, duration=DURATIONS, moment=MOMENTS)
    def pin_running(self, sequence: Shadow, duration: int | None, moment: str | None) -> Holders:
        before = self.driver.pins[:]
        self.amid(moment, sequence, "pin", **prompt_of(sequence), duration=duration)
        return added(self.driver.pins, before)

    @precondition(has_blocks)
    @rule(target=pins, request=REQUESTS, duration=DURATIONS)
    def pin_while_decoding(self, request: Arguments, duration: int | None) -> Holders:
        before = self.driver.pins[:]
        for sequence in self.arrive(request, "commit"):
            self.pin_running(sequence, duration, "decode")
            self.release(sequence, False)
        return added(self.driver.pins, before)

    @rule(
        target=pins,
        prefixes=st.lists(requests(["scope"]), min_size=1, max_size=2),
        duration=DURATIONS,
        chunk_tokens=pick(None, 2),
    )
    def pin_prompts(self, prefixes: list[Arguments], **options: int | None) -> Holders:
        prompts, scope = [p["tokens"] for p in prefixes], prefixes[0].get("scope", UNSCOPED)
        self.traffic.remember(prompts[0], scope, ())
        before = self.driver.pins[:]
        self.do("pin_prompts", prompts=prompts, **identity(scope, ()), **options)
        return added(self.driver.pins, before)

    @rule(pin=consumes(pins))
    def unpin(self, pin: Shadow) -> None:
        if pin in self.driver.pins:
            self.do("unpin", index=self.driver.pins.index(pin))

    # Time, drops and the rest.

    @precondition(has_deadlines)
    @rule()
    def tick(self) -> None:
        self.do("tick")

    @precondition(has_deadlines)
    @rule(later=st.booleans())
    def expire(self, later: bool) -> None:
        if later:
            self.tick()
        self.do("expire")

    @precondition(is_in_use)
    @rule(prefix=recent_prompts(), length=pick(None, None, -1, -2, 0, 1, 2))
    def release_subtree(self, prefix: Arguments, length: int | None) -> None:
        self.do("release_subtree", **_as_prefix(prefix, length))

    @precondition(is_in_use)
    @rule(sequence=sequences, length=pick(None, -1, 1), moment=MOMENTS)
    def release_subtree_of(self, sequence: Shadow, length: int | None, moment: str | None) -> None:
        self.amid(moment, sequence, "release_subtree", **_as_prefix(prompt_of(sequence), length))

    @precondition(has_scopes)
    @precondition(is_in_use)
    @rule(key=pick("lora", "salt"))
    def release_scopes(self, key: str) -> None:
        self.do("release_scopes", **{key: "x"})

    @precondition(is_in_use)
    @rule()
    def clear(self) -> None:
        self.do("clear")

    @precondition(has_room)
    @precondition(is_in_use)
    @rule(
        target=sequences,
        width=pick(1, 2, 3),
        drafts=pick(0, 1, 2, 3),
        beside=pick((), (1,)),
        excess=pick(0, 1, -3),
        keep=pick(False, False, False, True),
    )
    def add_dummy_sequences(
        self, width: int, drafts: int, beside: Sequence[int], excess: int, keep: bool
    ) -> Holders:
        """Of about the longest length that fits."""
        before = self.driver.sequences[:]
        shape = {"beam_width": width, "drafts": drafts}
        self.do("add_dummies", lengths=list(beside), excess=excess, **shape)
        dummies = list(added(self.driver.sequences, before))
        while dummies and not keep:
            self.on(dummies.pop(), "release")
        return multiple(*dummies)

    @precondition(is_in_use)
    @rule(sequence=sequences, kind=pick(*MISTAKES))
    def make_a_mistake(self, sequence: Shadow, kind: str) -> None:
        self.on(sequence, "mistake", kind=kind)

    @precondition(has_cached)
    @precondition(is_in_use)
    @rule()
    def subscribe_late(self) -> None:
        self.do("rejoin")


def _as_prefix(prompt: Arguments, length: int | None) -> Arguments:
    others = {name: value for name, value in prompt.items() if name != "tokens"}
    return {"prefix": prompt["tokens"][: None if "media" in prompt else length], **others}


def prompt_of(sequence: Shadow) -> Arguments:
    media = [item for item in sequence.media if item.end <= len(sequence.tokens)]
    return {"tokens": sequence.tokens[:], **identity(sequence.scope, media)}


def added(holders: list[Shadow], before: list[Shadow]) -> Holders:
    return multiple(*(holder for holder in holders if holder not in before))
