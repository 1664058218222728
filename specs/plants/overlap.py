"""The planted bugs in what an engine needs that schedules ahead."""

from specs.plants.planting import edited

OVERLAP = (
    edited(
        "copy-from-unwritten",
        "A partial hit is copied from a block that is only scheduled",
        "state.search:best_partial",
        "run.blocks and run.written",
        "run.blocks",
    ),
    edited(
        "pin-on-unwritten",
        "A pin takes blocks that are only scheduled",
        "manager.manager:KVCacheManager._pin",
        "written_only=True)\n            if not",
        "written_only=False)\n            if not",
    ),
    edited(
        "retraction-spares-follower",
        "A retraction spares one of the followers",
        "manager.commands.schedule:followers",
        "found[1:]",
        "found[2:]",
    ),
    edited(
        "abort-leaves-step",
        "A request that is released before its step runs leaves its blocks as written (vLLM)",
        "manager.commands.branch:_keep_committed",
        "withdraw(journal, progress)",
        "from kvstate.manager.commands.schedule import confirm; confirm(journal, progress, 99)",
    ),
    edited(
        "schedule-moves-window",
        "Scheduling lets go of blocks that the step still reads",
        "manager.manager:KVCacheManager.schedule",
        "require.committable(progress, count))",
        "(n := require.committable(progress, count)));"
        " commit.move_windows(self._journal, progress.sequence, n)",
    ),
    edited(
        "stable-table-swaps",
        "A stable table's duplicate is swapped for the cached block",
        "manager.commands.store:_pass_over",
        "Advanced if journal.config.stable_tables",
        "Advanced if False",
    ),
    edited(
        "no-promotion",
        "A cached block stays held for the sake of its duplicate alone",
        "manager.commands.tables:promote_duplicates",
        "group.successors(cached)",
        "{}",
    ),
    edited(
        "key-not-shifted",
        "With `kv_lookahead`, a block is stored under its own tokens",
        "manager.progress:Progress.keys",
        "start + self.shift, end + self.shift",
        "start, end",
    ),
    edited(
        "hit-within-media",
        "With `whole_media`, a hit ends inside an image",
        "planning.hits:find_hit",
        "item.start < hit.num_tokens",
        "item.start + 1 < hit.num_tokens",
    ),
    edited(
        "stale-lookup",
        "A lookup keeps its hit when the cache has changed",
        "planning.hits:Lookup._current",
        "found_at != (now := self._state.last_event)",
        "False",
    ),
    edited(
        "shared-ids-counted-twice",
        "`available_tokens` offers each group all of the shared blocks",
        "planning.room:room_in_each_group",
        " // len(space.groups)",
        "",
    ),
    edited(
        "feed-sends-keys",
        "With `kv_lookahead`, routers get the shifted tokens",
        "router.publish.unshifting:Unshifter.tokens",
        "tokens.tobytes()[: len(keys)]",
        "keys",
    ),
)
