"""The fake engine's word that KV will be written, has been, or will not be after all."""

from collections.abc import Sequence
from functools import partial

from kvstate.model import NO_BLOCK
from specs.driver import blocks, checkpoints
from specs.driver.engine import NONSENSE, accepted, followers, leaders, put, run_step
from specs.driver.failures import Check, require
from specs.driver.labels import cached_labels, label_runs
from specs.driver.rig import Rig
from specs.driver.shadow import Shadow


def schedule(rig: Rig, sequence: int, num_tokens: int | None = None) -> None:
    shadow, size = rig.sequences[sequence], rig.layout.tokens_per_block
    count = len(shadow.labels) if num_tokens is None else num_tokens
    call = partial(rig.cache.schedule, rig.handle(sequence), num_tokens)
    is_first = count // size > shadow.num_committed // size and _is_first_to_compute(rig, shadow)
    if not accepted(rig, call, invalid=count > len(shadow.labels)):
        return
    shadow.num_scheduled, shadow.late = max(shadow.num_scheduled, count), True
    if is_first:
        cached, last = cached_labels(label_runs(rig.cache.snapshot())), count - count % size - 1
        shared = all((g, shadow.labels[last]) in cached for g in rig.attention)
        require(shared, Check.SCHEDULED_IS_SHARED, "{} is not in the tree", shadow)


def retract(rig: Rig, sequence: int) -> None:
    leader = rig.sequences[sequence]
    expected = followers(rig, leader)
    ended = rig.cache.retract(rig.handle(sequence))
    same = sorted(handle.id for handle in ended) == sorted(s.handle.id for s in expected)
    require(same, Check.FOLLOWERS_END, "it ended {}, not {}", ended, expected)
    rig.sequences = [shadow for shadow in rig.sequences if shadow not in expected]
    leader.num_scheduled = 0


def commit(rig: Rig, sequence: int, num_tokens: int | None = None) -> None:
    shadow = rig.sequences[sequence]
    count = len(shadow.labels) if num_tokens is None else num_tokens
    is_news = count > shadow.num_committed
    if not (invalid := _cannot_commit(rig, shadow, count)):
        _compute(rig, shadow, count)
    call = partial(rig.cache.commit, rig.handle(sequence), num_tokens)
    if accepted(rig, call, invalid=invalid) and is_news:
        rig.saving = shadow if checkpoints.is_saved_at_commit(rig, shadow) else None


def commit_all(rig: Rig, batch: Sequence[int]) -> None:
    for index in batch:
        _compute(rig, rig.sequences[index], len(rig.sequences[index].labels))
    rig.cache.commit_all(rig.handles(batch))


def load(rig: Rig, sequence: int, num_tokens: int) -> None:
    """Commit KV that was copied in, and has nonsense in the blocks behind each window."""
    shadow, size = rig.sequences[sequence], rig.layout.tokens_per_block
    gaps = [
        (group, table[at // size], at % size)
        for group, (layout, table) in enumerate(zip(rig.layout.groups, rig.tables(shadow)))
        for at in range(shadow.num_committed, layout.first_needed_block(num_tokens, size) * size)
        if table[at // size] != NO_BLOCK
    ]
    invalid = (
        _cannot_commit(rig, shadow, num_tokens)
        or any(blocks.holders(rig.model, group, block) > 1 for group, block, _ in gaps)
        or (num_tokens > shadow.num_committed and (shadow.is_scheduled or leaders(rig, shadow)))
    )
    if not invalid:
        _compute(rig, shadow, num_tokens)
        shadow.has_gaps = True
        for group, block, offset in gaps:
            if offset >= blocks.num_cached_tokens(rig.model, group, block):
                put(rig, group, [block * size + offset], [NONSENSE])
    call = partial(rig.cache.commit, rig.handle(sequence), num_tokens, within_windows=True)
    accepted(rig, call, invalid=invalid)


def _cannot_commit(rig: Rig, shadow: Shadow, count: int) -> bool:
    in_gap = rig.has_windows and shadow.num_committed < count < shadow.num_loaded
    return in_gap or count > len(shadow.labels)


def _compute(rig: Rig, shadow: Shadow, count: int) -> None:
    if count > shadow.num_committed:
        run_step(rig, shadow, count)
        shadow.num_committed = count
        del shadow.states[: max(0, count - shadow.length + shadow.num_drafts)]


def _is_first_to_compute(rig: Rig, shadow: Shadow) -> bool:
    """Whether its next block is new to the tree, and nothing keeps it out."""
    size, start = rig.layout.tokens_per_block, shadow.num_committed // rig.layout.tokens_per_block
    if not rig.is_storing(shadow) or shadow.stalled_at or shadow.num_loaded:
        return False
    label = shadow.labels[(start + 1) * size - 1 :][:1]
    return not any(own[size - 1 :: size].count(*label) for _, _, own in rig.runs if label) and all(
        blocks.holders(rig.model, group, block) == 1
        for group, table in zip(rig.attention, rig.tables(shadow))
        for block in table[start:]
    )
