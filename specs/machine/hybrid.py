"""The rules for one budget, recurrent states and sparse windows, beside all the others."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from specs.driver import Case, room
from specs.driver.shadow import Shadow
from specs.hybrids import as_hybrid
from specs.machine.base import DrivenMachine, has_blocks, has_room, has_windows
from specs.machine.overlap import CacheMachine
from specs.machine.rules import COMPANY, FEW, REQUESTS, Holders, added, prompt_of, sequences
from specs.machine.strategies import TOKENS, Arguments, pick, setups

BOUNDARIES = pick((), (), (2,), (1, 4), (3, 6))
DRAFTS = pick(1, 2, 3)


@st.composite
def hybrid_setups(draw: st.DrawFn) -> tuple[Case, list[str]]:
    case, options = draw(setups())
    return as_hybrid(case, lambda values: draw(st.sampled_from(values))), options


def has_arena(machine: DrivenMachine) -> bool:
    return machine.driver.layout.arena is not None


class HybridMachine(CacheMachine):
    @initialize(setup=hybrid_setups(), ending=pick("close", "drain"))
    def start(self, setup: tuple[Case, list[str]], ending: str) -> None:
        super().start(setup, ending)

    # Checkpoints.

    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS, boundaries=BOUNDARIES, ends=st.booleans())
    def prefill_to_checkpoints(
        self, request: Arguments, boundaries: tuple[int, ...], ends: bool
    ) -> Holders:
        before = self.driver.sequences[:]
        for sequence in self.arrive(request | {"boundaries": boundaries}):
            for stop in self.driver.handle(len(before)).checkpoints:
                if stop <= len(sequence.labels):
                    self.on(sequence, "commit", num_tokens=stop)
            self.on(sequence, "commit")
            if ends:
                self.release(sequence, False)
        return added(self.driver.sequences, before)

    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS, steps=FEW, flood=st.booleans())
    def converse(self, request: Arguments, steps: int, flood: bool) -> Holders:
        """The next turn begins with the last one's output, perhaps after that left the device."""
        before = self.driver.sequences[:]
        for sequence in self.arrive(request):
            self.decode(sequence, "alone", steps, 1)
            self.finish(sequence)
            if flood:
                self.add_dummy_sequences(1, 0, (), 0, False)
            self.arrive(prompt_of(sequence) | {"tokens": [*sequence.tokens, 2]})
        return added(self.driver.sequences, before)

    @precondition(has_room)
    @rule(target=sequences, sequence=sequences, token=TOKENS)
    def branch(self, sequence: Shadow, token: int) -> Holders:
        before = self.driver.sequences[:]
        self.on(sequence, "commit")
        self.on(sequence, "fork")
        self.append(sequence, "beams", (token, 1))
        return added(self.driver.sequences, before)

    # Drafts.

    @rule(sequence=sequences, company=COMPANY, count=DRAFTS, token=pick(0, 1, None))
    def draft(self, sequence: Shadow, company: str, count: int, token: int | None) -> None:
        if token is None:
            self.together(sequence, company, "grow", count=count, draft=True)
        else:
            self.on(sequence, "extend", tokens=[token] * count, draft=True)

    @rule(sequence=sequences, count=DRAFTS, token=TOKENS, rejected=FEW)
    def speculate(self, sequence: Shadow, count: int, token: int, rejected: int) -> None:
        self.on(sequence, "commit")
        self.draft(sequence, "alone", count, token)
        self.truncate(sequence, rejected, False)
        self.on(sequence, "commit")

    # One budget.

    @precondition(has_arena)
    @rule(spare=pick(0, 0, -1, 1, 99), settle=st.booleans(), undo=st.booleans())
    def resize(self, spare: int, settle: bool, undo: bool) -> None:
        """To about the least that the holders need, or to the most."""
        driver, before = self.driver, self.driver.model.num_chunks
        assert driver.layout.arena is not None
        if settle and driver.sequences:
            self.commit_all(driver.sequences[0], "all")
        self.do(
            "resize", chunks=min(room.least_chunks(driver) + spare, driver.layout.arena.max_chunks)
        )
        if undo:
            self.do("resize", chunks=before)

    @precondition(has_arena)
    @precondition(has_blocks)
    @rule(target=sequences, request=REQUESTS, other=pick(1, 2))
    def scatter(self, request: Arguments, other: int) -> Holders:
        """Two requests take blocks in turn, and one leaves its own between those of the other."""
        before, size = self.driver.sequences[:], self.driver.layout.tokens_per_block
        pair = self.arrive({"tokens": [other]}, "commit") + self.arrive(request, "commit")
        for sequence in pair:
            self.extend(sequence, size, 0)
            self.on(sequence, "commit")
        for sequence in pair[:1]:
            self.release(sequence, False)
        return added(self.driver.sequences, before)

    @precondition(has_windows)
    @precondition(has_blocks)
    @rule(target=sequences, hit=pick(1, 2, 3), exact=pick(True, True, False))
    def admit_exact_chunk(self, hit: int, exact: bool) -> Holders:
        """A hit shifts chunks that are as long as a window group can hold."""
        layout, before = self.driver.layout, self.driver.sequences[:]
        size, window = layout.tokens_per_block, max(group.window or 0 for group in layout.groups)
        chunk = max(1, self.traffic.blocks_per_group + (1 - window) // size) * size
        self.serve({"tokens": [2] * hit})
        tokens = [2] * hit + [1] * 2 * chunk
        self.arrive({"tokens": tokens, "chunk_tokens": chunk, "exact_chunk": exact})
        return added(self.driver.sequences, before)
