"""Recurrent states, and caches with one budget, in a store."""

import pytest

from kvstate import Media
from kvstate.stores import PrefixStore
from kvstate.transfer import Prefix
from tests.unit.stores.support import PATIENT, PROMPT, objects
from tests.unit.transfer.hybrids import KINDS, WINDOW_IN_AN_ARENA, make_hybrid, run

ALL = KINDS | {"a window in an arena": WINDOW_IN_AN_ARENA}


def serve(place, kind, prompt, *, media=(), saves=False, known=0, **options):
    with make_hybrid(kind) as cache:
        store = PrefixStore(cache, place, model="m", deadline=PATIENT)
        if known:
            run(cache, prompt[:known], media=media)
        store.prefetch(prompt, media=media).finish()
        hit = run(cache, prompt, media=media, **options)
        if saves:
            store.save(Prefix(prompt, None, media))
        return hit


@pytest.mark.parametrize("kind", ALL.values(), ids=ALL)
def test_a_hit_ends_where_every_group_was_saved(tmp_path, kind):
    media = [Media(9, 14, b"image")]
    serve(tmp_path, kind, PROMPT, media=media, saves=True, boundaries=[12])
    prompts = [[*PROMPT, 7], PROMPT, [*PROMPT[:22], 99]]
    hits = [serve(tmp_path, kind, prompt, media=media) for prompt in prompts]
    assert hits == ([30, 29, 20] if kind is WINDOW_IN_AN_ARENA else [30, 28, 12])
    assert serve(tmp_path, kind, prompts[0], media=media, known=18) == 30


def test_a_damaged_state_falls_back_to_the_one_before(tmp_path):
    serve(tmp_path, KINDS["states"], PROMPT, saves=True)
    (last_state := objects(tmp_path)[0]).write_bytes(last_state.read_bytes()[:-1] + b"!")
    assert serve(tmp_path, KINDS["states"], [*PROMPT, 7]) == 28


@pytest.mark.parametrize(("length", "hit"), [(66, 66), (67, 64), (65, 64)])
def test_a_state_is_never_saved_for_a_shorter_tail(tmp_path, length, hit):
    kind = KINDS["states"] | {"tokens_per_block": 32}
    serve(tmp_path, kind, list(range(length)), saves=True)
    assert serve(tmp_path, kind, list(range(80))) == hit
