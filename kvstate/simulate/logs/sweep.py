"""Playing one log against several caches."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, tee
from pathlib import Path

from kvstate.config import MAX_BLOCKS, CacheConfig
from kvstate.errors import UnreadableInput
from kvstate.log import Checkpoint, LogReader
from kvstate.log.format.records import SIGNATURE
from kvstate.model import Admitted
from kvstate.model.events import blocks_taken
from kvstate.model.terms import TOKEN_BYTES
from kvstate.simulate.logs.player import LogPlayer
from kvstate.simulate.logs.stories import Step
from kvstate.simulate.logs.traffic import Traffic
from kvstate.simulate.sweep import Sweep

_BATCH = 512  # steps; taking turns after each one would empty the processor's caches


def is_log(trace: str) -> bool:
    if trace != "-" and Path(trace).is_dir():
        return any(Path(trace).glob("*.kvlog"))
    if trace == "-" or not Path(trace).is_file() or not os.access(trace, os.R_OK):
        return False
    with open(trace, "rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def config_of(reader: LogReader) -> CacheConfig:
    """The log's own settings. Its events have keys for tokens, so no lookahead is applied again."""
    known = {k: v for k, v in reader.header.config.items() if k in CacheConfig.model_fields}
    return CacheConfig(**known | {"kv_lookahead": 0})


def sweep_log(
    reader: LogReader,
    configs: Sequence[CacheConfig],
    *,
    log: str | os.PathLike[str] | None = None,
    lookahead: int | None = None,
    warn: Callable[[str], None],
    progress: Callable[[float], object],
) -> Sweep:
    """The configs differ in size and policy only. A `log` is for a single one.

    With a `lookahead`, the next so many requests are announced in place of those that waited.
    """
    traffic = Traffic(reader, with_queue=lookahead is None)
    unlimited = _unlimited(reader, configs[0])
    with ExitStack() as stack:
        players = []
        for config in (*configs, unlimited):
            players.append(LogPlayer(config, traffic, log=None if config is unlimited else log))
            stack.enter_context(players[-1].cache)
        steps = _announcing(traffic.steps(), lookahead) if lookahead else traffic.steps()
        while batch := list(islice(steps, _BATCH)):
            for player in players:
                for step in batch:
                    player.play(step)
            progress(traffic.share_read)
        *runs, ceiling = [player.finish() for player in players]
    for run, player in zip(runs, players):
        if player.num_refused:
            warn(
                f"pins, holds, quotas and resizes that a pool of {run.label} refused, and did "
                f"without: {player.num_refused:,}"
            )
    if traffic.gaps:
        count = sum(gap.last_event - gap.first_event + 1 for gap in traffic.gaps)
        warn(
            f"the log lacks {count:,} events; the caches are filled with what its own then held, "
            "in no order of age, and only later requests count"
        )
    if traffic.has_store:
        warn(
            "the log's cache had a store, which gives only what it gave then; a cache that evicts "
            "more than the log's did would load more, and so hit more than is shown"
        )
    if traffic.num_late:
        warn("some requests committed their output too late for the replay to know its tokens")
    if torn := reader.torn_tail:
        warn(f"the log is cut off at offset {torn.offset}; all before it was played")
    return Sweep(runs, ceiling.hit_rate, None, traffic.reused_tokens / traffic.prompt_tokens)


def _announcing(steps: Iterator[Step], lookahead: int) -> Iterator[Step]:
    def begins(step: Step) -> bool:
        return step.action == "admit" and step.story.kind == "request"

    steps, later = tee(steps)
    arrivals, count = filter(begins, later), lookahead + 1
    for step in steps:
        if begins(step):
            yield from (Step(step.time, "expect", each.story) for each in islice(arrivals, count))
            count = 1
        yield step


def _unlimited(reader: LogReader, like: CacheConfig) -> CacheConfig:
    """One group of full attention, with room for all that the log's sequences ever had."""
    sizes = (reader.header.layout.tokens_per_block, like.tokens_per_block)
    num_tokens, has_requests = 0, False
    for item in reader.read(checkpoints=False):
        if isinstance(item, Checkpoint):
            num_tokens += sum(len(r.tokens) // TOKEN_BYTES + max(sizes) for r in item.snapshot.runs)
        for event in item if isinstance(item, list) else ():
            if isinstance(event, Admitted):
                num_tokens += len(event.tokens) // TOKEN_BYTES + 2 * max(sizes)
                has_requests |= event.counted and event.reason == "request"
            elif event.group == 0 and event.reason in ("grow", "fork", "dummy"):
                num_tokens += max(sizes) * len(blocks_taken(event))
    if not has_requests:
        raise UnreadableInput(f"{reader.path} has no requests")
    return CacheConfig(
        num_blocks=min(MAX_BLOCKS, num_tokens // like.tokens_per_block + 1),
        tokens_per_block=like.tokens_per_block,
        partial_reuse=like.partial_reuse,
        whole_media=like.whole_media,
        max_tokens=like.max_tokens,
        pin_budget=1,
        verify=False,
    )
