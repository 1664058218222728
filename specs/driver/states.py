"""The fake engine's recurrent layers. A state is the label of the last token that it has seen.

The live state is updated in place: what it holds is read first, so a copy that was lost shows.
"""

from collections.abc import Sequence

from kvstate.model import NO_BLOCK
from specs.driver import blocks
from specs.driver.failures import Check, require
from specs.driver.labels import LabelledRun, labels_of
from specs.driver.rig import Rig
from specs.driver.shadow import Prompt, Shadow

FRESH, IN_FLIGHT = 0, 1


def held(rig: Rig, shadow: Shadow) -> list[int]:
    """The ids of its live state and its drafts' states."""
    return [block for block in rig.tables(shadow)[-1] if block != NO_BLOCK]


def after(rig: Rig, shadow: Shadow, lengths: range) -> list[int]:
    """Which of those is to hold the state after each of these lengths."""
    own, settled = _counted(rig, shadow), shadow.length - shadow.num_drafts
    return [own[max(0, length - settled)] for length in lengths]


def begin(rig: Rig, shadow: Shadow, hit: int) -> None:
    if rig.has_states:
        shadow.states = [shadow.labels[hit - 1] if shadow.num_loaded <= hit > 0 else FRESH]


def cached(rig: Rig, runs: Sequence[LabelledRun]) -> dict[int, int]:
    """The id of each cached state, by its label."""
    size = rig.layout.tokens_per_block
    return {
        own[: end * size][-1]: block
        for run, _, own in runs
        if run.group == rig.layout.recurrent
        for end, block in enumerate(run.blocks, 1)
    }


def is_on_host(rig: Rig, prompt: Prompt, hit: int) -> bool:
    if not (rig.has_states and hit):
        return False
    label = labels_of(prompt[1], prompt[0], prompt[2], 0)[hit - 1]
    return cached(rig, rig.runs)[label] >= rig.layout.groups[-1].num_blocks


def take_slots(rig: Rig, starts: list[tuple[Shadow, int]], given: list[int]) -> None:
    slots = [b for s, start in starts for b in after(rig, s, range(start + 1, s.length + 1))]
    require(given == slots, Check.HANDLES_AGREE, "states {}, not {}", given, slots)
    for block in set(slots):
        alone = blocks.holders(rig.model, len(rig.attention), block) == 1
        require(alone, Check.ONE_WRITER, "others hold state {}", block)


def compute(rig: Rig, shadow: Shadow, end: int) -> None:
    """Take the live state, and then each draft's, to the first `end` tokens."""
    group, own, settled = len(rig.attention), held(rig, shadow), shadow.length - shadow.num_drafts
    lengths = [min(end, settled), *range(settled + 1, end + 1)]
    for index, (block, length) in enumerate(zip(own, lengths)):
        if length > shadow.num_committed:
            read_back(rig, [block], shadow.states[index : index + 1])
            label = shadow.labels[length - 1] if length <= len(shadow.labels) else IN_FLIGHT
            for store in rig.stores:
                store.write(group, [block], [label])
            for hold in rig.holds:  # one that was taken in mid-step sees the step
                if block in (shared := held(rig, hold)):
                    hold.states[shared.index(block)] = label
            shadow.states[index] = label


def read_back(rig: Rig, ids: Sequence[int], labels: list[int]) -> None:
    for store in rig.stores if ids else ():
        intact = store.read(len(rig.attention), ids) == labels
        detail = "states {} have other contents in the {}"
        require(intact, Check.BYTES_READ_BACK, detail, ids, type(store).__name__)


def check_all(rig: Rig) -> None:
    """Read back every cached state, on either tier, and every one that is held."""
    found = cached(rig, rig.runs)
    ids, labels = list(found.values()), list(found)
    for shadow in rig.shadows:
        ids, labels = ids + _counted(rig, shadow), labels + shadow.states
    for shadow, handle in zip(rig.sequences, rig.handles(range(len(rig.sequences)))):
        shown, own = list(handle.block_table(len(rig.attention))), held(rig, shadow)
        require((handle.state, shown) == (own[0], own), Check.HANDLES_AGREE, "it shows {}", shown)
    read_back(rig, ids, labels)


def _counted(rig: Rig, shadow: Shadow) -> list[int]:
    own = held(rig, shadow)
    require(len(own) == len(shadow.states), Check.HANDLES_AGREE, "{} has {}", shadow, own)
    return own
