"""Whether the blocks that go with a victim, in a hybrid cache's other groups, were of no use."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvstate.model import Event, Media, ModelState, ReuseScope, SubtreeReleased
from kvstate.model.lookup import longest_hit
from kvstate.model.terms import TOKEN_BYTES
from specs.driver.failures import Check, require


@contextmanager
def losing_no_hit(model: ModelState, event: Event) -> Iterator[None]:
    """Around the event's fold, where the policy names no subtree itself."""
    if not (isinstance(event, SubtreeReleased) and event.reason == "pressure"):
        yield
        return
    prefixes = list(_prefixes_in(model, event))
    before = [longest_hit(model.layout, model.groups, *prefix) for prefix in prefixes]
    yield
    after = [longest_hit(model.layout, model.groups, *prefix) for prefix in prefixes]
    require(after == before, Check.LOSS_IS_NEEDED, "hits fell from {} to {}", before, after)


def _prefixes_in(
    model: ModelState, event: SubtreeReleased
) -> Iterator[tuple[ReuseScope, bytes, tuple[Media, ...]]]:
    """Each that ends in a run which loses blocks."""
    paths: list[tuple[bytes, tuple[Media, ...]]] = []
    for run in model.snapshot().runs:
        above, media = (b"", ()) if run.parent is None else paths[run.parent]
        paths.append((tokens := above + run.tokens, media := (*media, *run.media)))
        if run.group == event.group and not set(run.blocks).isdisjoint(event.blocks):
            for end in range(len(tokens), len(above), -TOKEN_BYTES):
                yield run.scope, tokens[:end], media
