"""The planted bugs. Most are faults that a real KV cache has had."""

from specs.plants.planting import Edit, Plant


def _plant(name: str, about: str, function: str, old: str, new: str, *more: Edit) -> Plant:
    return Plant(name, about, (Edit(function, old, new), *more))


_KEEP_EMPTY_ROOT = Edit("state.tree:Tree._unlink", "del self.roots[run.scope]", "pass")

_EVENTS = (
    _plant(
        "silent-descendants",
        "An evicted ancestor's descendants leave with no event (TensorRT-LLM)",
        "manager.eviction:make_room",
        "release_subtrees(core, group, [run],",
        "[group.evicted(Evicted(*core.journal.stamp(cause, 'pressure', group.index, r.tier),"
        " r.blocks[:])) for r in subtree([run])[:0:-1]]; release_subtrees(core, group, [run],",
    ),
    _plant(
        "silent-take-over",
        "Partial reuse takes over a leaf with no event (TensorRT-LLM)",
        "manager.admission:_take_over",
        "core.journal.emit(LeafFreed(",
        "group.leaf_freed(LeafFreed(",
    ),
    _plant(
        "endless-clear",
        "Clearing a tree with a childless root never returns (TensorRT-LLM)",
        "manager.dropping:drop_scopes",
        "num_dropped += release_subtrees(core, group, roots, 0, None, reason)",
        "for root in roots:\n"
        "            while not root.children: pass\n"
        "            num_dropped += release_subtrees(core, group, [root], 0, None, reason)\n"
        "            del group.tree.roots[root.scope]",
        _KEEP_EMPTY_ROOT,
    )._replace(hangs=True),
    Plant("empty-scopes", "The roots of empty scopes pile up", (_KEEP_EMPTY_ROOT,)),
    _plant(
        "duplicate-removal",
        "An eviction is emitted twice",
        "manager.eviction:_evict",
        "journal.emit(Evicted(*stamp, run.blocks[-count:]))",
        "for blocks in [run.blocks[-count:]] * 2:"
        " journal.emit(Evicted(*journal.stamp(cause, 'pressure', *stamp[-2:]), blocks))",
    ),
    _plant(
        "head-before-tail",
        "A chain is evicted from its head",
        "manager.eviction:_evict",
        "run.blocks[-count:]",
        "run.blocks[:count]",
    ),
    _plant(
        "second-copy",
        "Two requests that compute one prefix both store it",
        "manager.storing:_store_in",
        "if above is not None and above.children:",
        "if False:",
    ),
)

_HITS = (
    _plant(
        "hit-across-salts",
        "A salted request falls back on unsalted blocks",
        "manager.hits:find_hit",
        "size, block_bytes =",
        "scope = ReuseScope(scope.lora); size, block_bytes =",
    ),
    _plant(
        "media-forgotten",
        "Admission drops the digests, so two images share blocks",
        "manager.arguments:check_media",
        "return tuple(ordered)",
        "return ()",
    ),
    _plant(
        "whole-prompt-hit",
        "A hit leaves no token to compute",
        "manager.admission:plan_admission",
        "prompt_length - 1)",
        "prompt_length)",
    ),
    _plant(
        "smallest-of-groups",
        "The hit is the shortest of the groups' paths, though a window has a gap",
        "manager.hits:_valid_for_all",
        "if run.tier is None and run.start < depth:",
        "if False:",
    ),
    _plant(
        "store-before-commit",
        "Release stores tokens that were never committed, such as drafts",
        "manager.branching:release",
        'store(core, running, running.num_committed, "release")',
        'store(core, running, running.length, "release")',
    ),
    _plant(
        "store-false-ignored",
        "A request that asked not to be stored is stored",
        "manager.serving:ServingCalls.admit",
        'check_flag("store", store)',
        "True",
    ),
    _plant(
        "old-weights-return",
        "A request that ran through a drop stores its KV afterwards",
        "manager.dropping:drop_prefix",
        "running.starts_with(prefix, media)",
        "False",
    ),
    _plant(
        "drop-takes-too-much",
        "A drop also takes the blocks above the prefix's last",
        "manager.dropping:drop_prefix",
        "depth = (len(prefix) // TOKEN_BYTES - 1) // core.block_size",
        "depth = 0",
    ),
)

_HOLDERS = (
    _plant(
        "evicts-own-match",
        "A request makes room before it holds its hit, and evicts it",
        "manager.admission:_take_blocks",
        "hold_share(core,",
        "make_room(core, group, num_new - bool(take_over), running); hold_share(core,",
    ),
    _plant(
        "lost-reference",
        "A fork is not counted as a holder of private blocks",
        "state.group:Group.fork",
        "self.extra_holders.update(parent.blocks[parent.num_stored :])",
        "pass",
    ),
    _plant(
        "leaked-reference",
        "A cached block keeps a holder that has let go",
        "state.tree:Tree.let_go",
        "run.holders -= 1",
        "run.holders -= run.holders == 1",
    ),
    _plant(
        "double-release",
        "Releasing twice is accepted",
        "manager.serving:ServingCalls.release",
        "running = self._running(sequence)",
        "running = sequence._running\n        if running.finished: return",
    ),
    _plant(
        "skipped-copy-on-write",
        "Beams write into the tail that they share",
        "manager.growth:_copiers",
        "others > left.get(block, 0)",
        "False",
    ),
    _plant(
        "stale-fast-path",
        "`append` keeps its shortcut across a fork",
        "manager.branching:fork",
        "core.next_slots.look_again(parent)",
        "pass",
    ),
    _plant(
        "pin-keeps-fast-path",
        "`append` keeps its shortcut into a block that a new pin shares",
        "manager.pinning:place",
        "core.next_slots.look_again_at_all()",
        "pass",
    ),
    _plant(
        "short-copy",
        "A partial copy lacks its last token",
        "manager.growth:copy_last_block",
        "target, num_tokens))",
        "target, max(1, num_tokens - 1)))",
    ),
    _plant(
        "drafts-keep-blocks",
        "Truncation keeps the blocks of rejected drafts",
        "manager.branching:truncate",
        "blocks_for(length,",
        "blocks_for(running.length,",
    ),
    _plant(
        "transfer-loses-blocks",
        "Blocks that a transfer is using are swapped for cached ones",
        "manager.storing:_detach_for_transfer",
        '_is_shared_with("hold"',
        '_is_shared_with("none"',
    ),
    _plant(
        "pins-never-expire",
        "A pin outlives its duration",
        "manager.pinning:place",
        "core.has_deadlines = True",
        "pass",
    ),
)

_RETENTION = (
    _plant(
        "recompute-loses-priority",
        "A block that is computed again loses the priority of its copy on the host",
        "manager.storing:_emit_stored",
        "existing.priority",
        "DEFAULT_PRIORITY",
    ),
    _plant(
        "priority-expires-late",
        "A priority outlasts the moment at which it is due",
        "manager.expiry:expire",
        "[0] <= journal.now",
        "[0] < journal.now",
    ),
)

_CAPACITY = (
    _plant(
        "capacity-ignores-beams",
        "`available_tokens` counts one beam",
        "manager.capacity:longest_prompt",
        "budget.beam_width * ",
        "",
    ),
    _plant(
        "dummy-leak",
        "A dummy batch that does not fit keeps its first requests",
        "manager.branching:add_dummies",
        "return None",
        "return (len(lengths) > 1 and add_dummies(core, lengths[:-1], budget) and None) or None",
    ),
    _plant(
        "matched-counted-free",
        "Matched idle blocks are counted as available too",
        "manager.admission:_check_group",
        " - share.num_idle",
        "",
    ),
    _plant(
        "needless-refusal",
        "A request that would just fill the pool is refused",
        "manager.admission:_check_group",
        "if needed > available:",
        "if needed >= available:",
    ),
    _plant(
        "reservation-ignores-beams",
        "A reservation covers one beam's new tokens",
        "manager.capacity:decode_blocks",
        "budget.beam_width * per_beam",
        "per_beam",
    ),
    _plant(
        "reserved-blocks-taken",
        "An unreserved request takes promised blocks",
        "manager.admission:_check_group",
        "if reservation is not None or core.reservations:",
        "if reservation is not None:",
    ),
    _plant(
        "needless-take-over",
        "A partial hit takes over a cached block though a copy would fit",
        "manager.admission:_is_in_the_way",
        "== group.num_available",
        "<= group.num_available",
    ),
    _plant(
        "pin-budget-forgets-pins",
        "The budget counts a new pin's blocks, and not those of the others",
        "manager.pinning:_num_pinned",
        "held + added",
        "added",
    ),
    _plant(
        "namesakes-are-beams",
        "Requests with one id are told that they can never fit together",
        "manager.growth:never_fits",
        "member.family",
        "member.holder.request",
    ),
    _plant(
        "evicts-whole-runs",
        "Eviction takes a whole run where one block is short",
        "manager.eviction:make_room",
        "min(shortfall, policy.portion(run))",
        "len(run.blocks)",
    ),
)

_OUTSIDE = (
    _plant(
        "offload-race",
        "Copies that touch one block are not ordered",
        "gpu.pool.waves:waves_of",
        "return waves",
        "return waves[::-1]",
    ),
    _plant(
        "copy-ignores-gaps",
        "Consecutive blocks are copied as one stretch, though their targets have gaps",
        "gpu.pool.waves:stretches",
        " | (targets[1:] != targets[:-1] + 1)",
        "",
    ),
    _plant(
        "forks-keep-old-rows",
        "`BatchTables` swaps a duplicate in one row, and not in those of its forks",
        "gpu.tables.rows:BlockTableRows._swap",
        ".nonzero()[0].tolist():",
        ".nonzero()[0].tolist()[:1]:",
    ),
    _plant(
        "feed-drops-extra-keys",
        "Routers are not told which blocks an image overlaps",
        "router.wire.encoding:EventEncoder.stored",
        "if extra_keys is not None:",
        "if scope.salt is not None and extra_keys is not None:",
    ),
    _plant(
        "feed-misses-take-over",
        "Routers are not told of a leaf that was taken over",
        "router.publish.projection:Projection._removed",
        "self._withdraw(",
        "isinstance(event, ev.LeafFreed) or self._withdraw(",
    ),
    _plant(
        "feed-unchained-hashes",
        "A block's hash leaves out its parent's",
        "router.publish.projection:Projection._stored",
        "self._hasher.chain(parent,",
        "self._hasher.chain(scope_hash(event.scope),",
    ),
    _plant(
        "late-feed-is-empty",
        "A feed that starts late leaves out the contents",
        "router.publish.projection:Projection.start_from",
        "for run in snapshot.runs:",
        "for run in ():",
    ),
    _plant(
        "log-wrong-offset",
        "The log restores a stored block's tokens from the start of the prompt",
        "log.codec:encode_commands",
        "offset += event.start * block_bytes",
        "pass",
    ),
    _plant(
        "checkpoint-loses-priority",
        "The model forgets priorities when it resumes from a checkpoint",
        "model.state:ModelState.restore",
        "(run.priority, run.duration)",
        "DEFAULT_RETENTION",
    ),
)

PLANTS = (*_EVENTS, *_HITS, *_HOLDERS, *_RETENTION, *_CAPACITY, *_OUTSIDE)
