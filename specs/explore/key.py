"""When two states are the same.

The key has all that a later command can depend on: not only the snapshot, but where runs are split,
the order of siblings and of eviction, the counters, the reservations and the shortcuts of `append`.
It leaves out four things, and each is sound because the code cannot tell the difference:

- Block ids are renamed in order of appearance. The code only compares them, uses them as indices
  and asks for their tier, which the key keeps. So all blank blocks of a tier are alike.
  In an arena an id also tells the chunk, so there ids are kept, with the order of the blank ones.
- Sequence ids and names are replaced by their order. They are only looked up.
- Event numbers are replaced by their order. Later ones are larger than all of them either way.
- Times are counted from now. Decisions use only differences of times.

Statistics decide nothing. The tests check that equal keys have equal successors, and that
fields.py lists every field of the manager, so that a new one cannot be overlooked.
"""

import marshal
from typing import Any, cast

from xxhash import xxh3_128_digest

from kvstate.manager.progress import Progress
from kvstate.model import Tier
from kvstate.policies.floors import Floors
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.policies.wanted import WantedLast
from kvstate.state.group import Group
from kvstate.state.policy import EvictionPolicy
from kvstate.state.queue import RunQueue
from kvstate.state.run import Run
from kvstate.state.search import subtree
from specs.driver import Driver

_HEADER_BYTES = 64  # of a stored object


def state_key(driver: Driver) -> bytes:
    cache, now = driver.cache, driver.clock.now
    state, roster = cache._state, cache._roster
    names = {space: {-1: -1} for space in state.spaces}
    order = list(roster.by_id)
    facts: list[Any] = [state.has_deadlines]
    for arena in state.arenas:
        facts += (arena.num_chunks, arena.owners.tobytes(), arena.free.all().tobytes())
        for space in state.spaces:
            names[space] |= {block: block for block in range(space.num_ids)}
            facts.append(space.blanks[arena.tier].all().tobytes())
    facts += [_group_facts(group, names[group.space], order, now) for group in state.groups]
    for space in state.spaces:
        columns = driver.model.groups[space.groups[0]].space.one
        facts.append([(columns.phase[b], columns.holders[b]) for b in names[space] if b >= 0])
    for groups in state.rivals:
        space, runs = groups[0].space, [run for group in groups for run in _runs(group)]
        ages = sorted({run.last_used for run in runs if run.blocks and not run.holders})
        facts += (
            [_policy_facts(policy, runs) for policy in space.policies],
            [ages.index(run.last_used) for run in runs if run.blocks and not run.holders],
            [blanks.count for blanks in space.blanks],
        )
    for tenant in state.tenants.by_salt.values() if state.tenants else ():
        runs = [run for group in state.groups for run in _runs(group) if not run.holders]
        most = tenant.quota.lapse_after or 0
        facts += (
            repr(tenant.quota),
            [min(most, now - run.idle_since) for run in runs if run.blocks],
        )
    facts.append([(repr(waiter.prompt), waiter.rank) for waiter in driver.waiting])
    by_group = [names[group.space] for group in state.groups]
    families = [progress.sequence.family for progress in roster.by_id.values()]
    facts += [_progress_facts(progress, by_group, order) for progress in roster.by_id.values()]
    facts.append(list(map(families.index, families)))
    for reservation in state.ledger.reservations.values():
        terms, members = reservation.terms, list(map(order.index, reservation.members))
        facts.append((terms.firm, terms.claims, terms.decode_claims, members))
    batch = cache._last_batch
    is_kept = batch is not None and batch.num_ended == roster.num_ended
    facts.append([order.index(m.sequence.id) for m in batch.members] if batch and is_kept else None)
    for shadow in driver.shadows:
        promise, deadline = shadow.promise, shadow.deadline
        budget = promise and repr((promise.budget, promise.chunk_tokens, promise.void))
        remaining = None if deadline is None else max(0.0, deadline - now)
        facts.append(
            (order.index(shadow.handle.id), shadow.may_store, shadow.prompt, budget, remaining)
        )
        facts.append((shadow.late, shadow.num_written, shadow.stalled_at, shadow.states))
    outside = driver.outside  # its keys are random, and objects that were dropped decide nothing
    facts.append(bool(outside.objects))
    facts += sorted(what[1:] for what in outside.sound.values()), sorted(outside.known)
    facts.append(
        sorted(
            outside.objects[key][_HEADER_BYTES:] for key in outside.damaged & outside.objects.keys()
        )
    )
    return xxh3_128_digest(marshal.dumps(facts, 2))  # later versions encode object identity


def tree_key(driver: Driver) -> bytes:
    """The positions in the trees, how they are cut into runs, and which have blocks."""
    facts = [
        (
            index,
            run.scope.lora,
            run.scope.salt,
            run.tokens,
            run.media and repr(run.media),
            len(run.children),
            len(run.blocks),
        )
        for index, group in enumerate(driver.cache._state.groups)
        for run in _runs(group)
    ]
    return marshal.dumps(facts, 2)


def _runs(group: Group) -> list[Run]:
    return subtree(group.tree.roots.values())


def _group_facts(group: Group, name_of: dict[int, int], order: list[int], now: float) -> list[Any]:
    tree, name, runs = group.tree, name_of.setdefault, _runs(group)
    facts: list[Any] = [repr(list(tree.roots)), tree.num_cached, tree.num_idle, group.num_in_use]
    for run in runs:
        is_timed = bool(run.blocks) and not run.holders and run.duration is not None
        facts += (
            (run.tokens, run.media and repr(run.media), run.start, run.end, len(run.children)),
            [name(block, len(name_of)) for block in run.blocks],
            (run.tier is Tier.HOST, run.holders, run.device_children, run.offered, run.passed),
            (run.priority, run.duration, is_timed and now - run.idle_since),
            run.writer and order.index(run.writer) + 1,
        )
    facts.append(_in_order(tree.deadlines, runs))
    for table in group.tables.values():
        blocks = [name(block, len(name_of)) for block in table.blocks]
        facts += (blocks, table.first, table.num_stored)
    facts.append(sorted((name_of.get(b, -1), len(found)) for b, found in group.listers.items()))
    facts.append([(name_of.get(b, -1), name_of.get(twin, -1)) for b, twin in group.twins.items()])
    return facts


def _policy_facts(policy: EvictionPolicy, runs: list[Run]) -> list[Any]:
    """Its order, and what each layer keeps back. Hints count by their prompts, in `state_key`."""
    if isinstance(policy, WantedLast):
        return [_in_order(policy._latest_first, runs), _policy_facts(policy.inner, runs)]
    if isinstance(policy, Floors):
        shelves = [
            (key, shelf.policy and _policy_facts(shelf.policy, runs))
            for key, shelf in policy._shelves.items()
        ]
        shelved = list(map(runs.index, policy._shelved.values()))
        return [shelves, shelved, _policy_facts(policy.inner, runs)]
    return _in_order(cast(LeastRecentlyUsed, policy)._queue, runs)


def _in_order(queue: RunQueue, runs: list[Run]) -> list[int]:
    return [runs.index(entry.run) for entry in queue._entries]


def _progress_facts(
    progress: Progress, names: list[dict[int, int]], order: list[int]
) -> tuple[Any, ...]:
    sequence, prompt, counts, size = (
        progress.sequence,
        progress.prompt,
        progress.counts,
        progress.size,
    )
    slots = [column[progress.row] for column in counts.next_slots]
    in_use = slots[0] % size  # else the manager plans again, and reads none of them
    widths = [1 if group == counts.recurrent else size for group in range(len(slots))]
    awaited = [(order.index(n), end) for n, end in (progress.awaited or {}).items() if n in order]
    return (
        (sequence.kind, sequence.scope.lora, sequence.scope.salt, sequence.storing),
        sequence.is_warm_up,
        (progress.head, progress.tail, progress.prompt_length, prompt.tokens, prompt.max_reuse),
        (progress.length, progress.num_committed, counts.store_at[progress.row]),
        (progress.num_reused, progress.num_loaded, progress.num_scheduled, awaited),
        progress.checkpoints,
        (prompt.media and repr(prompt.media), sequence.retention and repr(sequence.retention)),
        in_use and [(name.get(at // n), at % n) for name, at, n in zip(names, slots, widths)],
    )
