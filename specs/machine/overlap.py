"""The rules for an engine that builds its next step while the last one runs."""

from hypothesis import strategies as st
from hypothesis.stateful import multiple, precondition, rule

from specs.driver.engine import followers
from specs.driver.shadow import Shadow
from specs.machine.base import DrivenMachine, has_blocks, has_room, overlaps
from specs.machine.rules import COMPANY, REQUESTS, EverydayRules, Holders, added, sequences
from specs.machine.strategies import TOKENS, Arguments, pick

_IDENTITY = ("tokens", "scope", "media")


def has_unnamed(machine: DrivenMachine) -> bool:
    return any(sequence.num_unnamed for sequence in machine.driver.sequences)


def has_scheduled(machine: DrivenMachine) -> bool:
    return any(sequence.is_scheduled for sequence in machine.driver.sequences)


def has_lookups(machine: DrivenMachine) -> bool:
    return bool(machine.looked_up)


class CacheMachine(EverydayRules):
    # Slots before tokens.

    @precondition(overlaps)
    @rule(sequence=sequences, company=COMPANY, count=pick(1, 1, 2, 4, 0), token=pick(0, 1, None))
    def grow(self, sequence: Shadow, company: str, count: int, token: int | None) -> None:
        """Mostly the tokens are then named at once."""
        if self.together(sequence, company, "grow", count=count) and count and token is not None:
            self.resolve(sequence, company, count, token)

    @precondition(has_unnamed)
    @rule(sequence=sequences, company=COMPANY, most=pick(1, 2, 9), token=TOKENS)
    def resolve(self, sequence: Shadow, company: str, most: int, token: int) -> None:
        everyone = self.driver.sequences
        if batch := [row for row in self.batch(sequence, company) if everyone[row].num_unnamed]:
            count = min(most, *(everyone[row].num_unnamed for row in batch))
            tokens = [(token + index) % 3 for index in range(count * len(batch))]
            self.do("resolve", batch=batch, tokens=tokens)

    # Sharing within a step.

    @precondition(overlaps)
    @rule(sequence=sequences, left=pick(0, 0, 1, 2))
    def schedule(self, sequence: Shadow, left: int) -> None:
        part = {"num_tokens": max(0, len(sequence.labels) - left)} if left else {}
        self.on(sequence, "schedule", **part)

    @precondition(overlaps)
    @precondition(has_blocks)
    @rule(
        target=sequences,
        request=REQUESTS,
        others=st.lists(REQUESTS, min_size=1, max_size=2),
        outcome=pick(None, "retract", "commit"),
    )
    def share_a_step(
        self, request: Arguments, others: list[Arguments], outcome: str | None
    ) -> Holders:
        """Each prompt begins as the one before it, and is scheduled before the next is admitted."""
        before = self.driver.sequences[:]
        step = self.arrive(request | {"late": True}, "schedule")
        for other in others:
            cut = 0 if "media" in request else len(other["tokens"]) % 3
            tokens = [*request["tokens"][: -cut or None], 1, 1]
            request = _options(other) | _prompt(request) | {"tokens": tokens, "late": True}
            step += self.arrive(request, "schedule")
        if step and outcome:
            if followers(self.driver, step[0]):
                self.on(step[0], "release")  # which is refused
            self.on(step[0 if outcome == "retract" else -1], outcome)
        return added(self.driver.sequences, before)

    @precondition(has_scheduled)
    @rule(sequence=sequences)
    def retract(self, sequence: Shadow) -> None:
        self.on(sequence, "retract")

    @precondition(overlaps)
    @precondition(has_blocks)
    @rule(
        target=sequences,
        request=REQUESTS,
        chunk=pick(2, 1, 3, 4),
        rival=pick(("commit", "release"), ("schedule",), ("commit",)),
    )
    def skip_ahead(self, request: Arguments, chunk: int, rival: tuple[str, ...]) -> Holders:
        """Another request overtakes a chunked one."""
        before, size = self.driver.sequences[:], self.driver.layout.tokens_per_block
        request = request | {"tokens": request["tokens"] + [1] * (size + chunk)}
        for sequence in self.arrive(request | {"chunk_tokens": chunk}, "commit"):
            self.arrive(_prompt(request) | {"late": True}, *rival)
            self.on(sequence, "skip_ahead")
        return added(self.driver.sequences, before)

    @precondition(overlaps)
    @rule(sequence=sequences)
    def skip_ahead_later(self, sequence: Shadow) -> None:
        self.on(sequence, "commit")
        self.on(sequence, "skip_ahead")

    # Lookups, which go stale while other rules run.

    @precondition(overlaps)
    @rule(request=REQUESTS)
    def lookup(self, request: Arguments) -> None:
        self.do("lookup", **_prompt(request), max_reuse=request.get("max_reuse"))
        self.looked_up.append(request | {"looked_up": True})

    @precondition(has_lookups)
    @precondition(has_room)
    @rule(target=sequences)
    def admit_looked_up(self) -> Holders:
        return multiple(*self.arrive(self.looked_up.pop(0)))

    @precondition(overlaps)
    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS)
    def admit_overtaken_lookup(self, request: Arguments) -> Holders:
        self.lookup(request)
        self.serve(_prompt(request))
        return multiple(*self.arrive(self.looked_up.pop()))


def _prompt(request: Arguments) -> Arguments:
    return {name: request[name] for name in _IDENTITY if name in request}


def _options(request: Arguments) -> Arguments:
    return {name: value for name, value in request.items() if name not in _IDENTITY}
