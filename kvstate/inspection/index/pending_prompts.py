"""The prompts that running sequences may yet store, found by the strands that they lie on.

A leak leaves thousands of sequences running, so an admission cannot be compared with them all.
"""

from collections.abc import Iterable

from kvstate.inspection.index.miss_causes import Prompt


class PendingPrompts:
    def __init__(self) -> None:
        self.by_sequence: dict[int, Prompt] = {}
        self._by_strand: dict[tuple[int, int], dict[int, Prompt]] = {}  # and by scope

    def add(self, sequence: int, prompt: Prompt) -> None:
        self.by_sequence[sequence] = prompt
        for part in prompt.path:
            self._by_strand.setdefault((part.strand, prompt.scope), {})[sequence] = prompt

    def discard(self, sequence: int) -> None:
        if prompt := self.by_sequence.pop(sequence, None):
            for key in {(part.strand, prompt.scope) for part in prompt.path}:
                del self._by_strand[key][sequence]
                if not self._by_strand[key]:
                    del self._by_strand[key]

    def rivals_of(self, prompt: Prompt, num_reused: int) -> Iterable[Prompt]:
        """All that can have the prompt's first missed token, oldest first."""
        missed = next((part for part in prompt.path if part.end > num_reused), None)
        if missed is None or num_reused == prompt.limit:
            return ()
        return self._by_strand.get((missed.strand, prompt.scope), {}).values()
