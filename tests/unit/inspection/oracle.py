"""The causes of misses by brute force: token by token, over the reference model's snapshots.

It shares nothing with the inspector. A prefix is a tuple of (token, its media items), and a
removal is found by comparing the whole tree before an event with the whole tree after it.
"""

from kvstate.model import (
    Admitted,
    Bridged,
    Created,
    Detached,
    Finished,
    Forked,
    ModelState,
    Released,
    Stored,
    SubtreeReleased,
    fold,
    unpack_tokens,
)


def spell(tokens, media, start=0):
    return tuple(
        (token, tuple(item for item in media if item.start == at))
        for at, token in enumerate(tokens, start)
    )


def cached_blocks(snapshot):
    """{(group, scope, the prefix that ends with the block): (its id, its tier)}"""
    size, prefixes, blocks = snapshot.layout.tokens_per_block, [], {}
    for run in snapshot.runs:
        above = () if run.parent is None else prefixes[run.parent]
        prefixes.append(above + spell(unpack_tokens(run.tokens), run.media, len(above)))
        for depth, block in enumerate(run.blocks, run.start + 1):
            blocks[run.group, run.scope, prefixes[-1][: depth * size]] = (block, run.tier)
    return blocks


class Oracle:
    def __init__(self, created):
        assert isinstance(created, Created)
        self.layout, self.size = created.layout, created.layout.tokens_per_block
        self.model = ModelState.empty(created.layout)
        fold(self.model, created)
        self.cached = {}
        self.losses = []  # (block as in `cached`, cause, event, request, idle seconds)
        self.last_release = {}  # by block as in `cached`: the event after which nobody held it
        self.held = set()
        self.seen = []  # (scope, text, event, request, whether it was a prompt)
        self.running = {}

    def apply(self, event):
        fold(self.model, event)
        snapshot = self.model.snapshot()
        cached = cached_blocks(snapshot)
        in_tables = {(g, b) for s in snapshot.sequences for g, t in enumerate(s.tables) for b in t}
        in_tables |= {(view.group, view.twin) for view in snapshot.duplicates}
        held = {block for block, (id_, _) in cached.items() if (block[0], id_) in in_tables}
        for block in self.cached.keys() - cached.keys():
            self.losses.append((block, *self._describe_loss(block, event)))
        self.last_release.update(dict.fromkeys(self.held - held, event))
        if isinstance(event, Stored):
            text = max(
                (block[2] for block in cached.keys() - self.cached.keys()), key=len, default=()
            )
            self.seen.append((event.scope, text, event.number, event.request, False))
        if isinstance(event, Bridged):
            text = spell(unpack_tokens(event.tokens), event.media)
            self.seen.append((event.scope, text, event.number, event.request, False))
            for end in range(self.size, len(text) + 1, self.size):
                block = (event.group, event.scope, text[:end])
                self.losses.append((block, "not_stored", event.number, event.request, None))
        self.cached, self.held = cached, held
        if isinstance(event, Admitted) and event.reason == "request":
            text = self._known(spell(unpack_tokens(event.tokens), event.media))
            self.seen.append((event.scope, text, event.number, event.request, True))
            if event.storing:
                self.running[event.sequence] = self.seen[-1]
        elif isinstance(event, Forked) and event.reason == "fork" and event.parent in self.running:
            self.running[event.sequence] = self.running[event.parent]
        elif isinstance(event, Finished | Detached):
            self.running.pop(event.sequence, None)

    def _describe_loss(self, block, event):
        release = None if block in self.held else self.last_release[block]
        if event.reason == "pressure":
            is_behind = isinstance(release, Released) and release.reason in ("window", "checkpoint")
            cause = "window" if is_behind else "evicted"
        elif event.reason == "retract" and isinstance(event, SubtreeReleased):
            cause = "retracted"
        else:
            cause = "dropped" if event.reason in ("drop", "clear") else "taken_over"
        return cause, event.number, event.request, release and event.time - release.time

    def _known(self, text):
        return text[: max(0, len(text) - self.layout.kv_lookahead)]

    def explain(self, scope, text, num_reused, max_reuse=None):
        """(cause, event, request) for each token after the hit."""
        length, text = len(text), self._known(text)
        last = min(len(text), length - 1)
        self.limit = last if max_reuse is None else min(last, max_reuse)
        items = [item for _, own in text for item in own][bool(self.layout.kv_lookahead) :]
        groups = sorted(range(len(self.layout.groups)), key=lambda g: self._has_window(g))
        tokens = range(num_reused, self.limit)
        fates = {at: {g: self._fate(g, scope, text, at) for g in groups} for at in tokens}
        reach = num_reused  # how far the hit would go if the windows had lost nothing
        while reach in fates and all(
            fate == "cached" or (fate and self._has_window(g)) for g, fate in fates[reach].items()
        ):
            reach += 1
        reach -= reach % self.size
        lost = [f for at in range(reach - 1, num_reused - 1, -1) for f in fates[at].values()]
        blame = next((fate for fate in lost if fate != "cached"), None)
        answers = []
        for at in tokens:
            fate = next((fate for fate in fates[at].values() if fate != "cached"), "cached")
            if at < reach or fate == "cached":
                in_item = self.layout.whole_media and any(m.start <= at < m.end for m in items)
                fate = blame or ("partial_media" if in_item else "partial_block", None, None)
            answers.append(fate or self._never_cached(scope, text, at, any(fates[at].values())))
        rest = ["max_reuse"] * (last - self.limit) + ["last_token"] * (length - last)
        return answers + [(cause, None, None) for cause in rest]

    def _has_window(self, group):
        return self.layout.groups[group].window is not None

    def _serves(self, block, text, at):
        """Whether a cached block, given as its whole prefix, lets `text` reuse the token."""
        start = at - at % self.size
        if len(block) == start + self.size <= self.limit and block == text[: len(block)]:
            return True
        return (
            self.layout.partial_reuse
            and at < len(block) <= start + self.size
            and block[: at + 1] == text[: at + 1]
            and not any(item for _, item in block[start:])
        )

    def _fate(self, group, scope, text, at):
        def helps(block):
            return block[:2] == (group, scope) and self._serves(block[2], text, at)

        if any(map(helps, self.cached)):
            return "cached"
        return next((loss[1:4] for loss in reversed(self.losses) if helps(loss[0])), None)

    def _never_cached(self, scope, text, at, is_in_some_group):
        def would_serve(entry):
            block = entry[1][: at - at % self.size + self.size]
            return entry[0] == scope and entry[4] and self._serves(block, text, at)

        def sharing(length):
            return [entry for entry in self.seen if entry[1][:length] == text[:length]]

        if rival := next(filter(would_serve, self.running.values()), None):
            return "not_committed", *rival[2:4]
        if offer := next(filter(would_serve, reversed(self.seen)), None):
            return "not_stored", *offer[2:4]
        if is_in_some_group:
            return "not_stored", None, None
        if alike := sharing(at + 1):
            if any(entry[0] == scope for entry in alike):
                return "partial_block", None, None
            return "other_scope", None, alike[0][3]
        known = max((length for length in range(at + 1) if sharing(length)), default=0)
        longer = [entry for entry in sharing(known) if known and len(entry[1]) > known]
        if longer and len(text) - known <= 16:  # test_forks.py has those that agree again
            return "differs", *longer[0][2:4]
        return "never_seen", None, None
