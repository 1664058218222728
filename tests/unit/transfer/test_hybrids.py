"""Transfers of recurrent states, and between caches that have one budget."""

import pytest

from kvstate import AttentionGroup, Media, RecurrentGroup, ReuseScope
from kvstate.transfer import (
    Export,
    Import,
    WrongModel,
    import_sequence,
    load_prefixes,
    save_prefixes,
)
from tests.unit.transfer.hybrids import KINDS, WINDOW_IN_AN_ARENA, advance, check, make_hybrid, run

PROMPT, SCOPE = list(range(1, 31)), ReuseScope("adapter", "tenant")
ALL = KINDS | {"a window in an arena": WINDOW_IN_AN_ARENA}
each_kind = pytest.mark.parametrize("kind", ALL.values(), ids=ALL)


def exported(kind, skip_tokens=0):
    """The sender decodes on before the export is read, which overwrites its live state."""
    cache = make_hybrid(kind)
    advance(cache, sequence := cache.admit(PROMPT, SCOPE))
    cache.append([sequence], [31])
    with Export(cache, sequence, model="m") as export:
        advance(cache, sequence)
        return export.read(skip_tokens=skip_tokens)


@each_kind
@pytest.mark.parametrize("known", [0, 10, 30])
@pytest.mark.parametrize("blocks_first", [False, True])
def test_an_imported_sequence_continues(kind, known, blocks_first):
    cache = make_hybrid(kind)
    if known:
        run(cache, PROMPT[:known], SCOPE)
    if blocks_first:
        incoming = Import(cache, PROMPT, SCOPE, model="m")
        sequence = incoming.sequence
        assert incoming.complete(exported(kind, sequence.num_reused_tokens))
    else:
        sequence = import_sequence(cache, exported(kind), model="m")
    assert (sequence.num_tokens, sequence.num_committed_tokens) == (31, 30)
    advance(cache, sequence)
    cache.release(sequence)
    assert run(cache, [*PROMPT, 31, 32], SCOPE) == 31
    for length in range(8, 31, 5):  # `run` checks whatever is reused
        run(cache, [*PROMPT[:length], 99], SCOPE, store=False)


@each_kind
def test_an_import_that_is_given_up_is_computed_from_its_hit(kind):
    run(cache := make_hybrid(kind), PROMPT[:10])
    with Import(cache, PROMPT, model="m") as incoming:
        assert incoming.sequence.num_committed_tokens == 10
    advance(cache, incoming.sequence)


@each_kind
def test_a_sequence_without_kv_is_exported(kind):
    cache = make_hybrid(kind)
    with Export(cache, cache.admit(PROMPT), model="m") as export:
        check(cache := make_hybrid(kind), import_sequence(cache, export.read(), model="m"))


@each_kind
@pytest.mark.parametrize("listed", [False, True])
def test_saved_prefixes_hit_where_they_did(kind, listed, tmp_path):
    cache, media = make_hybrid(kind), [Media(9, 14, b"image")]
    sequence = cache.admit(PROMPT, SCOPE, media=media, boundaries=[12])
    advance(cache, sequence)
    cache.release(sequence)
    save_prefixes(cache, tmp_path / "saved", [sequence] if listed else None, model="m")
    other = make_hybrid(kind)
    load_prefixes(other, tmp_path / "saved", model="m")
    prompts = [[*PROMPT[:14], 99], PROMPT, [*PROMPT, 7]]
    hits = [cache.match(prompt, SCOPE, media=media) for prompt in prompts]
    assert hits == ([14, 29, 30] if cache.layout.recurrent is None else [12, 28, 30])
    assert [run(other, prompt, SCOPE, media=media, store=False) for prompt in prompts] == hits


def test_a_small_pool_keeps_the_states_that_fit(tmp_path):
    run(cache := make_hybrid(KINDS["states"]), PROMPT, boundaries=[12])
    save_prefixes(cache, tmp_path / "saved", model="m")
    small = make_hybrid(KINDS["states"], num_blocks=5)
    load_prefixes(small, tmp_path / "saved", model="m")
    assert run(small, [*PROMPT[:18], 99]) == 12


def test_states_of_another_form_are_refused():
    other = RecurrentGroup(shapes=[(3, 2), (3,)], dtypes=["float32", "bfloat16"])
    cache = make_hybrid(KINDS["states"], groups=[AttentionGroup(), other])
    with pytest.raises(WrongModel, match="state_parts"):
        import_sequence(cache, exported(KINDS["states"]), model="m")
