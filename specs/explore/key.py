"""When two states are the same.

The key has all that a later command can depend on: not only the snapshot, but where runs are split,
the order of siblings and of eviction, the counters, the reservations and the shortcuts of `append`.
It leaves out four things, and each is sound because the code cannot tell the difference:

- Block ids are renamed in order of appearance. The code only compares them, uses them as indices
  and asks for their tier, which the key keeps. So all blank blocks of a tier are alike.
- Sequence ids and names are replaced by their order. They are only looked up.
- Event numbers are replaced by their order. Later ones are larger than all of them either way.
- Times are counted from now. Decisions use only differences of times.

Statistics decide nothing. The tests check that equal keys have equal successors, and that
fields.py lists every field of the manager, so that a new one cannot be overlooked.
"""

import marshal
from typing import Any, cast

from xxhash import xxh3_128_digest

from kvstate.manager.core import Core
from kvstate.manager.sequence import Running
from kvstate.model import Tier
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state.group import Group
from kvstate.state.queue import RunQueue
from kvstate.state.run import Run
from kvstate.state.search import subtree
from specs.driver import Driver


def state_key(driver: Driver) -> bytes:
    core, now = driver.cache._core, driver.clock.now
    names = [{-1: -1} for _ in core.groups]
    facts: list[Any] = [core.has_deadlines]
    for group, name_of, model in zip(core.groups, names, driver.model.groups):
        facts.append(_group_facts(group, name_of, now))
        facts.append([(model.phase[b]._name_, model.holders[b]) for b in name_of if b >= 0])
    reservations = list(core.reservations)
    facts += [_running_facts(core, running, names) for running in core.running.values()]
    facts += [(r.num_firm, r.claims, r.decode_claims) for r in reservations]
    order = list(core.running)
    batch = core.next_slots._last_batch
    facts.append(batch and [order.index(member.id) for member in batch.members])
    for shadow in driver.shadows:
        promise, deadline = shadow.promise, shadow.deadline
        terms = promise and repr((promise.budget, promise.chunk_tokens, promise.void))
        remaining = None if deadline is None else max(0.0, deadline - now)
        facts.append(
            (order.index(shadow.handle.id), shadow.may_store, shadow.prompt, terms, remaining)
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
        for index, group in enumerate(driver.cache._core.groups)
        for run in subtree(group.tree.roots.values())
    ]
    return marshal.dumps(facts, 2)


def _group_facts(group: Group, name_of: dict[int, int], now: float) -> list[Any]:
    tree, name = group.tree, name_of.setdefault
    runs = subtree(tree.roots.values())
    ages = sorted({run.last_used for run in runs if run.blocks and not run.holders})
    facts: list[Any] = [repr(list(tree.roots)), tree.num_cached, tree.num_idle]
    for run in runs:
        idle = bool(run.blocks) and not run.holders
        facts += (
            (run.tokens, run.media and repr(run.media), run.start, run.end, len(run.children)),
            [name(block, len(name_of)) for block in run.blocks],
            (run.tier is Tier.HOST, run.holders, run.device_children, run.offered),
            (run.priority, run.duration, idle and ages.index(run.last_used)),
            idle and run.duration is not None and now - run.idle_since,
        )
    queues = [cast(LeastRecentlyUsed, policy)._queue for policy in tree.policies]
    facts += [_in_order(queue, runs) for queue in (*queues, tree.deadlines)]
    for table in group.tables.values():
        blocks = [name(block, len(name_of)) for block in table.blocks]
        facts += (blocks, table.first, table.num_stored)
    facts.append(sorted([(name_of.get(b, -1), n) for b, n in group.extra_holders.items()]))
    return [facts, group.blanks[0].count, group.blanks[1].count]


def _in_order(queue: RunQueue, runs: list[Run]) -> list[int]:
    run_of = queue._run_of
    return [runs.index(run_of[ticket]) for _, ticket in sorted(queue._heap) if ticket in run_of]


def _running_facts(core: Core, running: Running, names: list[dict[int, int]]) -> tuple[Any, ...]:
    holder, reservation, size = running.holder, running.reservation, core.block_size
    next_slots = None
    if running.row is not None:
        slots = [int(row[running.row]) for row in core.next_slots._slots]
        in_use = slots[0] % size  # else the manager looks again, and reads none of them
        next_slots = in_use and [(n.get(s // size), s % size) for n, s in zip(names, slots)]
    return (
        (holder.kind, holder.scope.lora, holder.scope.salt, holder.storing),
        (running.head, running.tail, running.prompt_length, running.num_committed),
        (running.media and repr(running.media), running.retention, next_slots),
        reservation and list(core.reservations).index(reservation),
    )
