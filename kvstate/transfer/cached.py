"""Finding how much of a prefix is cached, and in which blocks."""

from typing import NamedTuple

import numpy as np

from kvstate.arguments import Tokens, check_list, check_media, check_scope, pack_prompt
from kvstate.manager.handles import Handle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.hits import find_hit
from kvstate.planning.prompt import prompt_of
from kvstate.state.kinds import blocks_for
from kvstate.transfer.format import Entry


class Prefix(NamedTuple):
    """A prefix's tokens, with the scope and media that tell it from others with those tokens."""

    tokens: Tokens
    scope: ReuseScope | None = None
    media: tuple[Media, ...] = ()


def locate(cache: KVCacheManager, item: Tokens | Prefix | Handle) -> Entry:
    """The cached part of a prefix, with the pool's ids in its tables.

    A recurrent group's table also has the earlier states that stand at the end of a block.
    """
    prefix = item if isinstance(item, (Prefix, Handle)) else Prefix(item)
    packed, scope = pack_prompt(prefix.tokens, cache.config.max_tokens), check_scope(prefix.scope)
    length, size = len(packed) // TOKEN_BYTES, cache.layout.tokens_per_block
    media = () if prefix.media is None else check_list("Media(start, end, digest)", prefix.media)
    reach = max((item.end for item in media if isinstance(item, Media)), default=0)
    packed = packed.ljust(min(reach, cache.config.max_tokens) * TOKEN_BYTES, b"\0")
    whole = Entry(np.frombuffer(packed, "<i4"), length, scope, check_media(media, packed), ())
    prompt = prompt_of(cache.layout, packed, scope, whole.media)
    state = cache._state
    hit = cache._read(lambda: find_hit(state, prompt, length, written_only=True))
    tables = []
    for path in hit.paths[: len(state.attention)] if hit.num_tokens else ():
        table = np.full(blocks_for(hit.num_tokens, size), -1, np.int32)
        for run in path:
            if run.blocks:
                table[run.start : run.end] = run.blocks[: len(table) - run.start]
        tables.append(table)
    if tables and state.recurrent is not None:
        tables.append(table := np.full_like(tables[0], -1))
        for end, run in state.recurrent.states_on(scope, packed, whole.media, hit.num_tokens):
            if end == hit.num_tokens or not end % size:
                table[(end - 1) // size] = run.blocks[(end - 1) // size - run.start]
    return shortened(whole, hit.num_tokens)._replace(tables=tuple(tables))


def shortened(entry: Entry, count: int, width: int | None = None) -> Entry:
    """The first `count` tokens. A media item that they cut keeps its end, which is in its key."""
    media = tuple(item for item in entry.media if item.start < count)
    tokens = entry.tokens[: max([count, *(item.end for item in media)])]
    tables = tuple(table[:width] for table in entry.tables)
    return entry._replace(tokens=tokens, num_written=count, media=media, tables=tables)
