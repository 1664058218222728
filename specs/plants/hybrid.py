"""The planted bugs in arenas, recurrent states and sparse windows."""

from specs.plants.planting import edited

_ARENA = (
    edited(
        "exact-chunk-shortened",
        "A first chunk is shortened though the engine has fixed its step",
        "planning.admission:plan_admission",
        "if not terms.exact:",
        "if True:",
    ),
    edited(
        "chunks-rounded-down",
        "A group's partly filled chunk is not counted",
        "state.arena:Arena.chunks_for",
        "-(-count // each)",
        "count // each",
    ),
    edited(
        "pins-anchor-chunks",
        "A request is refused that would fit if a pin's blocks moved",
        "state.arena:Anchors.count",
        'blocks and sequence.kind != "pin"',
        "blocks",
    ),
    edited(
        "evicts-instead-of-moving",
        "Eviction frees a whole chunk's worth where a few blocks are too many",
        "manager.commands.evict:_blocks_to_free",
        "(num_blocks - 1) % per_chunk + 1",
        "per_chunk",
    ),
    edited(
        "resize-moves-a-step",
        "A resize moves blocks that the engine is writing",
        "manager.preconditions:blocks_in_use",
        "progress.num_committed < progress.length",
        "False",
    ),
    edited(
        "resize-breaks-promise",
        "A shrink takes the memory that is reserved",
        "planning.resizing:plan_resize",
        "promised_blocks(state)",
        "[g.num_in_use[DEVICE] - g.tree.num_idle[DEVICE] for g in state.groups]",
    ),
)
_STATES = (
    edited(
        "state-of-unfinished-step",
        "Release stores a state that uncommitted tokens have changed",
        "manager.commands.branch:release",
        " and progress.num_committed == progress.length",
        "",
    ),
    edited(
        "beams-share-a-state",
        "Beams update the state that they share",
        "planning.growth:plan_growth",
        "writers if num_tokens else ()))",
        "mid_block))",
    ),
    edited(
        "first-draft-state-kept",
        "The state after the first draft lives on, however many were accepted (vLLM)",
        "manager.commands.states:commit_state",
        'let_go(journal, group, sequence, first, first + num_accepted, "commit")',
        "let_go(journal, group, sequence, first + 1, first + 1 + num_drafts, 'commit')",
    ),
    edited(
        "warm-up-forgets-states",
        "`available_tokens` leaves no room for the states of the other prompts",
        "planning.questions:CacheQuestions.available_tokens",
        "(len(lengths) + 1) * capacity.num_states(budget)",
        "1",
    ),
    edited(
        "checkpoint-skipped",
        "A commit at a checkpoint saves no state",
        "manager.commands.states:commit_state",
        "count in progress.checkpoints",
        "False",
    ),
    edited(
        "checkpoint-window-passed",
        "The window before a checkpoint counts as passed",
        "manager.commands.commit:move_windows",
        "(progress.num_reused, *progress.checkpoints)",
        "(progress.num_reused,)",
    ),
)
HYBRID = tuple(plant._replace(hybrid=True) for plant in (*_ARENA, *_STATES))
