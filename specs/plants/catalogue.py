"""The planted bugs. Most are faults that a real KV cache has had."""

from specs.plants.hybrid import HYBRID
from specs.plants.overlap import OVERLAP
from specs.plants.planting import Edit, Plant, edited
from specs.plants.sharing import SHARING

_KEEP_EMPTY_ROOT = Edit("state.tree:Tree._unlink", "del self.roots[run.scope]", "pass")

_EVENTS = (
    edited(
        "silent-descendants",
        "An evicted ancestor's descendants leave with no event (TensorRT-LLM)",
        "manager.commands.evict:_take_from",
        "release_subtrees(journal, group, [run],",
        "[group.evicted(Evicted(0, 0.0, None, None, 'pressure', r.group, r.tier, r.blocks[:]))"
        " for r in subtree([run])[:0:-1]]; release_subtrees(journal, group, [run],",
    ),
    edited(
        "silent-take-over",
        "Partial reuse takes over a leaf with no event (TensorRT-LLM)",
        "manager.commands.admit:_make_way",
        'journal.emit(LeafFreed, sequence, "partial", group.index, DEVICE, block)',
        "group.leaf_freed(LeafFreed(0, 0.0, None, sequence.id, 'partial', 0, DEVICE, block))",
    ),
    edited(
        "endless-clear",
        "Clearing a tree with a childless root never returns (TensorRT-LLM)",
        "manager.commands.drop:drop_scopes",
        "num_dropped += release_subtrees(journal, group, roots, 0, None, reason)",
        "for root in roots:\n"
        "            while not root.children: pass\n"
        "            num_dropped += release_subtrees(journal, group, [root], 0, None, reason)\n"
        "            del group.tree.roots[root.scope]",
        _KEEP_EMPTY_ROOT,
    )._replace(hangs=True),
    Plant("empty-scopes", "The roots of empty scopes pile up", (_KEEP_EMPTY_ROOT,)),
    edited(
        "duplicate-removal",
        "An eviction is emitted twice",
        "manager.commands.evict:_evict",
        'journal.emit(Evicted, cause, "pressure", run.group, run.tier, run.blocks[-count:])',
        "for fields in [(run.group, run.tier, run.blocks[-count:])] * 2:"
        " journal.emit(Evicted, cause, 'pressure', *fields)",
    ),
    edited(
        "head-before-tail",
        "A chain is evicted from its head",
        "manager.commands.evict:_evict",
        "run.blocks[-count:]",
        "run.blocks[:count]",
    ),
    edited(
        "second-copy",
        "Two requests that compute one prefix both store it",
        "manager.commands.store:store",
        "if above is not None and above.children:",
        "if False:",
    ),
)

_HITS = (
    edited(
        "hit-across-salts",
        "A salted request falls back on unsalted blocks",
        "planning.hits:_longest",
        "roots.get(prompt.scope)",
        "roots.get(type(prompt.scope)(prompt.scope.lora))",
    ),
    edited(
        "media-forgotten",
        "Admission drops the digests, so two images share blocks",
        "arguments:check_media",
        "return tuple(ordered)",
        "return ()",
    ),
    edited(
        "whole-prompt-hit",
        "A hit leaves no token to compute",
        "planning.questions:CacheQuestions._plan",
        "request.reusable",
        "request.length",
    ),
    edited(
        "smallest-of-groups",
        "The hit is the shortest of the groups' paths, though a window has a gap",
        "planning.hits:_valid_for_all",
        "if run.tier is None and run.start < depth:",
        "if False:",
    ),
    edited(
        "store-before-commit",
        "Release stores tokens that were never committed, such as drafts",
        "manager.commands.branch:_keep_committed",
        "count = progress.num_committed",
        "count = progress.num_keys",
    ),
    edited(
        "store-false-ignored",
        "A request that asked not to be stored is stored",
        "manager.manager:KVCacheManager.admit",
        'check_flag("store", store)',
        "True",
    ),
    edited(
        "old-weights-return",
        "A request that ran through a drop stores its KV afterwards",
        "manager.commands.drop:drop_prefix",
        "== (keys, prefix.key_media)",
        "is None",
    ),
    edited(
        "drop-takes-too-much",
        "A drop also takes the blocks above the prefix's last",
        "manager.commands.drop:drop_prefix",
        "depth = (length - 1) // journal.state.size",
        "depth = 0",
    ),
)

_HOLDERS = (
    edited(
        "evicts-own-match",
        "A request makes room before it holds its hit, and evicts it",
        "manager.commands.admit:_take_blocks",
        "tables.reuse(journal,",
        "make_room(journal, space, plan.num_blocks - hit.end, sequence); tables.reuse(journal,",
    ),
    edited(
        "lost-reference",
        "A fork is not counted as a holder of private blocks",
        "state.group:Group.forked",
        "self.listers.setdefault(block, {parent}).add(child)",
        "pass",
    ),
    edited(
        "leaked-reference",
        "A cached block keeps a holder that has let go",
        "state.tree:Tree.let_go",
        "run.holders -= 1",
        "run.holders -= run.holders == 1",
    ),
    edited(
        "double-release",
        "Releasing twice is accepted",
        "manager.manager:KVCacheManager.release",
        "progress = require.running(",
        "if sequence.is_released: return\n            progress = require.running(",
    ),
    edited(
        "skipped-copy-on-write",
        "Beams write into the tail that they share",
        "planning.growth:_copiers",
        "others > left.get(block, 0)",
        "False",
    ),
    edited(
        "stale-fast-path",
        "`append` keeps its shortcut across a fork",
        "manager.progress:Roster.fork",
        "parent.invalidate()",
        "pass",
    ),
    edited(
        "pin-keeps-fast-path",
        "`append` keeps its shortcut into a block that a new pin shares",
        "manager.commands.pin:place",
        "roster.invalidate_all()",
        "pass",
    ),
    edited(
        "short-copy",
        "A partial copy lacks its last token",
        "manager.commands.tables:copy_block",
        "target, count)",
        "target, max(1, count - 1))",
    ),
    edited(
        "drafts-keep-blocks",
        "Truncation keeps the blocks of rejected drafts",
        "manager.commands.grow:truncate",
        "blocks_for(length,",
        "blocks_for(progress.length,",
    ),
    edited(
        "transfer-loses-blocks",
        "Blocks that a transfer is using are swapped for cached ones",
        "manager.commands.store:_obstacle",
        '== "hold"',
        '== "none"',
    ),
    edited(
        "pins-never-expire",
        "A pin outlives its duration",
        "manager.commands.pin:expire_pins",
        "(journal.now, maxsize)",
        "(-1.0, maxsize)",
    ),
)

_RETENTION = (
    edited(
        "recompute-loses-priority",
        "A block that is computed again loses the priority of its copy on the host",
        "manager.commands.store:_emit_stored",
        "existing.priority",
        "DEFAULT_PRIORITY",
    ),
    edited(
        "priority-expires-late",
        "A priority outlasts the moment at which it is due",
        "manager.commands.retain:expire_priorities",
        "[0] <= journal.now",
        "[0] < journal.now",
    ),
)

_CAPACITY = (
    edited(
        "capacity-ignores-beams",
        "`available_tokens` counts one beam",
        "planning.capacity:longest_prompt",
        "budget.beam_width * ",
        "",
    ),
    edited(
        "dummy-leak",
        "A dummy batch that does not fit keeps its first requests",
        "manager.manager:KVCacheManager.add_dummy_sequences",
        "return None",
        "return branch.add_dummies(journal, self._roster, checked[:-1], budget) and None or None",
    ),
    edited(
        "matched-counted-free",
        "Matched idle blocks are counted as available too",
        "planning.admission:num_taken",
        " + hit.num_idle",
        "",
    ),
    edited(
        "needless-refusal",
        "A request that would just fill the pool is refused",
        "planning.room:check_available",
        "count > space.num_available",
        "count >= space.num_available",
    ),
    edited(
        "reservation-ignores-beams",
        "A reservation covers one beam's new tokens",
        "planning.capacity:decode_blocks",
        "budget.beam_width * per_beam",
        "per_beam",
    ),
    edited(
        "reserved-blocks-taken",
        "An unreserved request takes promised blocks",
        "planning.admission:_check_room",
        "plan.claims or state.ledger.reservations",
        "plan.claims",
    ),
    edited(
        "needless-take-over",
        "A partial hit takes over a cached block though a copy would fit",
        "manager.commands.admit:_in_the_way",
        "== groups[0].space.num_available",
        "<= groups[0].space.num_available",
    ),
    edited(
        "pin-budget-forgets-pins",
        "The budget counts a new pin's blocks, and not those of the others",
        "planning.pins:_num_pinned",
        "held + added",
        "added",
    ),
    edited(
        "namesakes-are-beams",
        "Requests with one id are told that they can never fit together",
        "planning.growth:never_fits",
        "writer[0].family",
        "writer[0].request",
    ),
    edited(
        "evicts-whole-runs",
        "Eviction takes a whole run where one block is short",
        "manager.commands.evict:_take_from",
        "min(most, policy.portion(run))",
        "len(run.blocks)",
    ),
)

_OUTSIDE = (
    edited(
        "offload-race",
        "Copies that touch one block are not ordered",
        "gpu.pool.waves:waves_of",
        "return waves",
        "return waves[::-1]",
    ),
    edited(
        "copy-ignores-gaps",
        "Consecutive blocks are copied as one stretch, though their targets have gaps",
        "gpu.pool.waves:stretches",
        " | (targets[1:] != targets[:-1] + 1)",
        "",
    ),
    edited(
        "forks-keep-old-rows",
        "`BatchTables` swaps a duplicate in one row, and not in those of its forks",
        "gpu.tables.rows:BlockTableRows._swap",
        ".nonzero()[0].tolist():",
        ".nonzero()[0].tolist()[:1]:",
    ),
    edited(
        "feed-drops-extra-keys",
        "Routers are not told which blocks an image overlaps",
        "router.wire.encoding:EventEncoder.stored",
        "if extra_keys is not None:",
        "if scope.salt is not None and extra_keys is not None:",
    ),
    edited(
        "feed-misses-take-over",
        "Routers are not told of a leaf that was taken over",
        "router.publish.projection:Projection._removed",
        "self._withdraw(",
        "isinstance(event, ev.LeafFreed) or self._withdraw(",
    ),
    edited(
        "feed-unchained-hashes",
        "A block's hash leaves out its parent's",
        "router.publish.projection:Projection._stored",
        "self._hasher.chain(parent,",
        "self._hasher.chain(scope_hash(event.scope),",
    ),
    edited(
        "late-feed-is-empty",
        "A feed that starts late leaves out the contents",
        "router.publish.projection:Projection.start_from",
        "for run in runs:",
        "for run in ():",
    ),
    edited(
        "log-wrong-offset",
        "The log restores a stored block's tokens from the start of the prompt",
        "log.format.codec:encode_commands",
        "offset += event.start * block_bytes",
        "pass",
    ),
    edited(
        "checkpoint-loses-priority",
        "The model forgets priorities when it resumes from a checkpoint",
        "model.state:ModelState.restore",
        "run.priority, run.duration",
        "*DEFAULT_RETENTION",
    ),
)

PLANTS = (
    *_EVENTS,
    *_HITS,
    *_HOLDERS,
    *_RETENTION,
    *_CAPACITY,
    *OVERLAP,
    *_OUTSIDE,
    *HYBRID,
    *SHARING,
)
