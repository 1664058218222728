"""The places where a short change keeps what follows it from being reused."""

from msgspec import Struct

from kvstate.inspection.excerpts import Excerpt, Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.questions.why import divergence_at

_NUM_PLACES = 10


class Break(Struct, frozen=True):
    """Prompts that change in front of the same text, as with a timestamp in a system prompt."""

    first_token: int  # the earliest at which one of them differs
    last_token: int  # and the latest
    requests: int
    num_matching_tokens: int  # missed, though an earlier prompt had them after the change
    request: str | None  # the one that lost the most, as an example
    event: int  # its admission
    text: Excerpt | None  # its text, given a tokenizer


def breaks(index: Index, first: int, last: int, quoter: Quoter | None) -> tuple[Break, ...]:
    """The costliest first."""
    rows = "FROM counted_forks WHERE admission BETWEEN ? AND ? AND matching"
    places = f"""SELECT place, min(at), max(at), count(*), sum(matching) {rows}
        GROUP BY 1 ORDER BY 5 DESC, 1 LIMIT {_NUM_PLACES}"""
    example = f"SELECT request, admission {rows} AND place = ? ORDER BY matching DESC, 2 LIMIT 1"
    found = []
    for place, earliest, latest, requests, lost in index.rows(places, first, last):
        request, event = index.one(example, first, last, place)
        divergence = divergence_at(index, event, quoter)
        assert divergence is not None
        found.append(Break(earliest, latest, requests, lost, request, event, divergence.text))
    return tuple(found)
