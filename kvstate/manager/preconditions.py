"""What a call demands of its sequences. Each refusal names the cause and the way out."""

from collections.abc import Iterable
from operator import attrgetter

from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument, InvalidSequence
from kvstate.manager.commands.schedule import followers, has_unwritten_tokens
from kvstate.manager.handles import Handle, SequenceHandle
from kvstate.manager.progress import Progress, Roster
from kvstate.model.terms import check_count
from kvstate.planning.growth import owns_from
from kvstate.state import LiveState
from kvstate.state.sequence import SequenceState

_progress, _counts = attrgetter("_progress"), attrgetter("counts")


def running(roster: Roster, handle: Handle, kind: type[Handle] = SequenceHandle) -> Progress:
    if not isinstance(handle, kind):
        wanted = "sequence from admit or fork" if kind is SequenceHandle else kind.__name__
        raise InvalidSequence(f"expected a {wanted}, not {handle!r:.60}")
    progress = handle._progress
    if progress.counts is not roster.counts:
        if progress.has_ended:
            raise InvalidSequence(f"{handle!r} was released; admit its tokens again")
        raise InvalidSequence(f"{handle!r} belongs to another manager; use that one")
    return progress


def all_running(roster: Roster, handles: list[SequenceHandle]) -> list[Progress]:
    """Distinct ones. A sound batch is checked without a loop in Python."""
    members = list(map(_progress, handles)) if set(map(type, handles)) == {SequenceHandle} else []
    if set(map(_counts, members)) != {roster.counts}:
        members = [running(roster, handle) for handle in handles]
    if len(set(members)) != len(members):
        raise InvalidSequence("a sequence is listed twice; list each once")
    return members


def all_named(members: Iterable[Progress]) -> None:
    for progress in members:
        if progress.num_unnamed:
            raise InvalidArgument(
                f"{progress.handle!r} has {progress.num_unnamed} unnamed tokens; "
                "resolve or truncate them first, or use grow"
            )


def unnamed(members: Iterable[Progress], count: int) -> None:
    for progress in members:
        if progress.num_unnamed < count:
            raise InvalidArgument(
                f"cannot name {count} tokens of {progress.handle!r}, which has "
                f"{progress.num_unnamed} unnamed; grow it first, or use append"
            )
        if not count:
            raise InvalidArgument("resolve needs at least one token for each sequence")


def no_drafts(members: Iterable[Progress]) -> None:
    for progress in members:
        if progress.num_draft_states:
            raise InvalidArgument(
                f"{progress.handle!r} has draft tokens with states of their own; "
                "truncate and commit them first, or pass draft=True"
            )


def committable(progress: Progress, count: int | None) -> int:
    """The count, by default the most that can be committed."""
    most = progress.num_keys
    if count is not None and count > most:
        check_count("num_tokens", count, 0, progress.length)
        raise InvalidArgument(
            f"only {most} tokens can be committed or scheduled, not {count}: their KV must depend "
            "on named tokens alone; resolve or add the later ones first"
        )
    return most if count is None else count


def whole_windows(state: LiveState, progress: Progress, count: int) -> None:
    if state.moving_groups and count > progress.num_committed:
        raise InvalidArgument(
            f"it was admitted with loaded_tokens={progress.num_loaded} and has no blocks behind "
            f"their windows, so it cannot commit only {count}"
        )


def own_gaps(state: LiveState, roster: Roster, progress: Progress, count: int) -> None:
    """The blocks that were left unwritten behind its windows are its own."""
    nothing_scheduled(roster, progress)
    sequence, start = progress.sequence, progress.num_committed // progress.size
    for group in state.moving_groups:
        table, end = sequence.tables[group.index], group.kind.first_needed(count)
        if not all(group.is_sole_holder(table, at) for at in range(max(start, table.first), end)):
            raise InvalidArgument("a fork, hold or pin shares the unwritten blocks; end it first")


def can_truncate(state: LiveState, config: CacheConfig, progress: Progress, length: int) -> None:
    check_count("length", length, 1, progress.length)
    if length == progress.length:
        return
    if length < progress.num_committed + progress.shift:
        raise InvalidArgument(
            f"cannot truncate to {length} tokens, since {progress.num_committed} are committed; "
            "truncate rejected drafts first and commit afterwards"
        )
    if length < max(progress.num_scheduled, progress.num_loaded) + progress.shift:
        raise InvalidArgument(
            f"cannot truncate to {length} tokens, since more are scheduled or being loaded; "
            "retract or release the sequence first"
        )
    if state.recurrent is not None and progress.length - length > progress.num_draft_states:
        raise InvalidArgument(
            f"cannot truncate to {length} tokens, since a recurrent state cannot be rewound; "
            "add tokens that may be rejected with draft=True"
        )
    if progress.sequence.reservation and length < progress.prompt_length:
        raise InvalidArgument("a reservation rests on the prompt, so it cannot be truncated")
    rewritten = length - progress.shift
    in_place = config.stable_tables or progress.shift
    if in_place and not owns_from(state, progress.sequence, rewritten):
        raise InvalidArgument(
            f"a fork or hold shares the KV after token {rewritten}, which stable tables and "
            "kv_lookahead write again in place; truncate before forking"
        )


def can_branch(
    roster: Roster, config: CacheConfig, forked: list[Progress], pruned: Iterable[Progress]
) -> None:
    if forked and config.kv_lookahead:
        raise InvalidArgument(
            "with kv_lookahead, beams would overwrite each other's last KV; admit each sample"
        )
    for progress in forked:
        if progress.num_unnamed:
            raise InvalidArgument(
                f"{progress.handle!r} has unnamed tokens, whose slots its beams would share; "
                "resolve or truncate them first"
            )
        if progress.num_scheduled:
            _no_own_schedule(progress)
        if roster.counts.recurrent is not None and progress.num_committed < progress.length:
            raise InvalidArgument(
                "a fork continues from the recurrent state, so commit all tokens first"
            )
        in_tail = progress.length % progress.size
        if config.stable_tables and in_tail and progress.num_committed < progress.length:
            raise InvalidArgument(
                "with stable tables a fork copies the last block at once, so commit it first"
            )
    for progress in pruned:
        if progress.num_scheduled:
            no_followers(roster, progress)


def blocks_in_use(roster: Roster, config: CacheConfig) -> list[tuple[SequenceState, int]]:
    """The sequences whose blocks an engine or a transfer may be addressing, from which index on."""
    found = []
    for progress in roster.by_id.values():
        sequence = progress.sequence
        if sequence.kind == "hold" or (config.stable_tables and sequence.kind != "pin"):
            found.append((sequence, 0))
        elif progress.num_committed < progress.length and sequence.kind != "pin":
            found.append((sequence, progress.num_committed // progress.size))
    return found


def nothing_scheduled(roster: Roster, progress: Progress) -> None:
    _no_own_schedule(progress)
    if has_unwritten_tokens(roster, progress):
        raise InvalidArgument(
            f"{progress.handle!r} reuses blocks that are only scheduled; commit their step first"
        )


def no_followers(roster: Roster, leader: Progress) -> None:
    if found := followers(roster, leader):
        raise InvalidArgument(
            f"{found[0].handle!r} reuses blocks that {leader.handle!r} is scheduled to write; "
            "commit them if the step has run, or else retract them"
        )


def _no_own_schedule(progress: Progress) -> None:
    if progress.num_scheduled > progress.num_committed:
        raise InvalidArgument(
            f"{progress.handle!r} has scheduled tokens; commit or retract them first"
        )
