"""News from a store. Other workers change a store too, so the model keeps no account of it."""

from .. import events as ev
from ..lookup import whole_block_hit
from ..rules import Rule
from ..state import ModelState
from ..terms import TOKEN_BYTES
from .common import need


def saved(state: ModelState, event: ev.Saved) -> None:
    """Requires: no sequence, and some tokens from the start of a block on.

    Effect: none.
    """
    _need_blocks(state, event)


def loaded(state: ModelState, event: ev.Loaded) -> None:
    """Requires: no sequence, and the tokens' whole blocks are a valid hit in the attention groups.

    Effect: none.
    """
    layout, length = state.layout, _length(event)
    need(event.first_token < length, Rule.WELL_FORMED, "it loads no token")
    paths = whole_block_hit(
        layout, state.groups[: layout.recurrent], event.scope, event.tokens, event.media
    )
    is_hit = len(paths[0]) == length // layout.tokens_per_block
    need(is_hit, Rule.HIT_MATCHES_PROMPT, "the tokens are not a hit")


def store_failed(state: ModelState, event: ev.StoreFailed) -> None:
    """Requires: no sequence, and a first token within the tokens.

    Effect: none.
    """
    _length(event)


def forgotten(state: ModelState, event: ev.Forgotten) -> None:
    """Requires: as `Saved`; or no tokens, and then the tree has nothing of the scope.

    Effect: none.
    """
    if event.extent == "blocks":
        _need_blocks(state, event)
        return
    need(not _length(event), Rule.WELL_FORMED, "a drop has no tokens")
    is_cached = any(group.tree.root(event.scope) for group in state.groups)
    need(not is_cached, Rule.WELL_FORMED, "the dropped scope is still cached")


def _need_blocks(state: ModelState, event: ev.StoreEvent) -> None:
    first, size = event.first_token, state.layout.tokens_per_block
    need(first < _length(event) and not first % size, Rule.WELL_FORMED, "it names no blocks")


def _length(event: ev.StoreEvent) -> int:
    length, extra = divmod(len(event.tokens), TOKEN_BYTES)
    need(event.sequence is None, Rule.WELL_FORMED, "a store's news is of no sequence")
    need(not extra and 0 <= event.first_token <= length, Rule.WELL_FORMED, "it is past its tokens")
    return length
