"""Seeded workloads of kinds that the public traces lack. Each is a list of requests."""

import random
from itertools import accumulate, count

from kvstate.simulate.request import Request, key_of


class Maker:
    """Collects prompts with their times. A prompt is a list of (key, length) pieces."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self._names = count()
        self._prompts = []

    def piece(self, median, spread=0.0):
        length = max(1, round(median * self.rng.lognormvariate(0, spread)))
        return key_of(next(self._names)), length

    def send(self, time, pieces):
        self._prompts.append((time, list(pieces)))

    def arrivals(self, rate, start, end):
        while (start := start + self.rng.expovariate(rate)) < end:
            yield start

    def requests(self, end):
        prompts = sorted((p for p in self._prompts if p[0] < end), key=lambda p: p[0])
        return [
            Request(number, time, [key for key, _ in pieces], [size for _, size in pieces], 0)
            for number, (time, pieces) in enumerate(prompts, 1)
        ]


def _agent_loop(maker, now, context, steps, delegate=None):
    rng = maker.rng
    for _ in range(steps):
        maker.send(now, context)
        now += 6 * rng.lognormvariate(0, 0.7)
        if delegate and rng.random() < 0.3:
            now = delegate(now)
        elif rng.random() < 0.08:  # waiting for the user
            now += 60 * rng.lognormvariate(0, 1)
        context = [*context, maker.piece(150, 0.7), maker.piece(500, 1.0)]
        if sum(length for _, length in context) > 48_000:  # compacted into a summary
            context = [context[0], maker.piece(2000, 0.3)]
    return now


def agents(maker, start, end):
    """Tool-call loops whose contexts grow until they are compacted."""
    systems = [maker.piece(4000, 0.4) for _ in range(4)]
    for now in maker.arrivals(0.25, start, end):
        context = [maker.rng.choice(systems), maker.piece(600, 1.0)]
        _agent_loop(maker, now, context, round(14 * maker.rng.lognormvariate(0, 0.8)))


def sub_agents(maker, start, end):
    """Agents that wait while short-lived ones run side by side."""
    rng, system = maker.rng, maker.piece(5000)
    roles = [maker.piece(2000, 0.3) for _ in range(3)]

    def delegate(now):
        shared = [rng.choice(roles), maker.piece(1500, 0.6)]
        return max(
            _agent_loop(maker, now + rng.random(), [*shared, maker.piece(300)], rng.randint(1, 7))
            for _ in range(rng.randint(1, 4))
        )

    for now in maker.arrivals(0.09, start, end):
        _agent_loop(maker, now, [system, maker.piece(1000, 1.0)], rng.randint(4, 26), delegate)


def rag(maker, start, end):
    """One question on three documents, drawn by Zipf's law."""
    system, documents = maker.piece(600), [maker.piece(2000, 0.5) for _ in range(2000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(documents) + 1)))
    for now in maker.arrivals(5, start, end):
        found = maker.rng.choices(documents, cum_weights=weights, k=3)
        maker.send(now, [system, *found, maker.piece(80, 0.5)])


def scans(maker, start, end):
    """A batch job that loops over a corpus, beside a few popular prompts."""
    corpus, popular = ([maker.piece(5000, 0.3) for _ in range(size)] for size in (300, 30))
    for step, now in enumerate(maker.arrivals(3, start, end)):
        maker.send(now, [corpus[step % len(corpus)], maker.piece(100)])
    for now in maker.arrivals(2, start, end):
        maker.send(now, [maker.rng.choice(popular), maker.piece(300, 0.5)])


def recency(maker, start, end):
    """LRU's best case: the chance of reuse depends on the place in its stack alone."""
    stack = []
    for now in maker.arrivals(5, start, end):
        depth = int(maker.rng.expovariate(1 / 80))
        repeats = depth < len(stack) and maker.rng.random() < 0.7
        stack.append(stack.pop(-1 - depth) if repeats else maker.piece(5000, 0.6))
        maker.send(now, [stack[-1], maker.piece(20)])


def moving(maker, start, end):
    """A working set that is replaced all at once, so that past popularity misleads."""
    for begin in range(start, end, 100):
        documents = [maker.piece(5000, 0.5) for _ in range(maker.rng.choice((30, 60, 120)))]
        for now in maker.arrivals(5, begin, min(end, begin + 100)):
            maker.send(now, [maker.rng.choice(documents), maker.piece(400, 0.8)])


def one_off(maker, start, end):
    """Nothing is ever repeated."""
    for now in maker.arrivals(5, start, end):
        maker.send(now, [maker.piece(5000, 0.6)])


def _in_turn(*kinds):
    def mixed(maker, start, end):
        span = (end - start) // len(kinds)
        for index, kind in enumerate(kinds):
            kind(maker, start + index * span, start + (index + 1) * span)

    return mixed


KINDS = {
    "agents": agents,
    "sub-agents": sub_agents,
    "rag": rag,
    "scans": scans,
    "recency": recency,
    "moving": moving,
    "shifting": _in_turn(rag, agents, scans, recency),
    "reversal": _in_turn(one_off, scans, recency),
}


def workload(name, *, seed=0, seconds=1200):
    """About five requests a second."""
    maker = Maker(seed)
    KINDS[name](maker, 0, seconds)
    return maker.requests(seconds)
