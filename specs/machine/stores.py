"""The rules for a store, beside all the others."""

from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from specs.driver import Case
from specs.driver.shadow import Shadow
from specs.machine.base import has_blocks
from specs.machine.hybrid import HybridMachine, hybrid_setups
from specs.machine.rules import REQUESTS, prompt_of, sequences
from specs.machine.strategies import Arguments, pick, recent_prompts, setups


class StoreMachine(HybridMachine):
    @initialize(
        setup=st.one_of(setups(), hybrid_setups()),
        ending=pick("close", "drain"),
        first_loss=pick(None, "forget", "lose", "flip"),
    )
    def start(
        self, setup: tuple[Case, list[str]], ending: str, first_loss: str | None = None
    ) -> None:
        case, options = setup
        config = case.config.model_copy(update={"kv_lookahead": 0})  # which no store takes
        super().start((replace(case, config=config), options), ending)
        if first_loss:  # among so many rules, few runs would load anything otherwise
            self.come_back({"tokens": [0] * config.tokens_per_block}, first_loss, 0, 1)

    @rule(prompt=recent_prompts())
    def save(self, prompt: Arguments) -> None:
        if prompt["tokens"]:
            self.do("save", **prompt)

    @rule(sequence=sequences)
    def save_running(self, sequence: Shadow) -> None:
        if all(item.end <= len(sequence.tokens) for item in sequence.media):
            self.save(prompt_of(sequence))

    @rule(prompt=recent_prompts(), more=pick(1, 0, 3))
    def prefetch(self, prompt: Arguments, more: int) -> None:
        if tokens := prompt["tokens"] + [1] * more:
            self.do("prefetch", **prompt | {"tokens": tokens})

    @rule(which=st.integers(0, 9), how=pick("flip", "lose"))
    def spoil(self, which: int, how: str) -> None:
        self.do("spoil", which=which, how=how)

    @precondition(has_blocks)
    @rule(
        request=REQUESTS,
        meanwhile=pick("flood", "flood", "forget", "flip", "lose", "clear"),
        which=st.integers(0, 9),
        more=pick(1, 0, 3),
    )
    def come_back(self, request: Arguments, meanwhile: str, which: int, more: int) -> None:
        """A prompt is saved, leaves memory wholly or in part, and is asked for again."""
        prompt = {name: request[name] for name in ("tokens", "scope", "media") if name in request}
        self.serve(prompt)
        self.save(prompt)
        if meanwhile == "flood":
            self.add_dummy_sequences(1, 0, (), -(which % 3), False)
        elif meanwhile == "clear":
            self.do("clear")
        else:
            scope = {"scope": prompt["scope"]} if "scope" in prompt else {}
            self.do("release_subtree", prefix=prompt["tokens"][: 1 + which % 4], **scope)
        if meanwhile in ("flip", "lose"):
            self.spoil(which, meanwhile)
        self.prefetch(prompt, more)
