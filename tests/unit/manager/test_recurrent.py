"""Recurrent groups, with an engine whose state is the tuple of all the tokens that it has seen."""

import pytest

from kvstate import (
    AttentionGroup,
    Budget,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    KVCacheManager,
    Media,
    RecurrentGroup,
)
from kvstate.model import Allocated, Checkpointed, Copied, Moved, Relocated

STATES = RecurrentGroup(shapes=[(4, 3), (2,)], dtypes=["float32", "bfloat16"])  # 64 bytes
GROUPS = (AttentionGroup(bytes_per_token=4), STATES)


class Engine:
    def __init__(self, groups=GROUPS, **settings):
        self.cache = KVCacheManager(CacheConfig(tokens_per_block=4, groups=groups, **settings))
        self.states, self.events = {}, []
        self.cache.subscribe(self.follow)

    def follow(self, events):
        self.events += events
        for event in (event for event in events if event.group == 1):
            if type(event) is Allocated:
                self.states |= dict.fromkeys(event.blocks, ())
            elif type(event) in (Copied, Checkpointed):
                self.states[event.target] = self.states[event.source]
            elif type(event) in (Moved, Relocated):
                self.states |= {t: self.states[b] for b, t in zip(event.blocks, event.targets)}

    def prefill(self, tokens, **options):
        sequence = self.cache.admit(tokens, **options)
        for stop in sorted({*sequence.checkpoints, len(tokens)}):
            self.states[sequence.state] += tuple(tokens[sequence.num_committed_tokens : stop])
            self.cache.commit(sequence, stop)
        self.check(sequence)
        return sequence

    def serve(self, tokens, **options):
        self.cache.release(sequence := self.prefill(list(tokens), **options))
        return sequence.num_reused_tokens

    def decode(self, sequences, tokens):
        for state, token in zip(self.cache.append(sequences, tokens)[1].tolist(), tokens):
            self.states[state] += (token,)
        self.cache.commit_all(sequences)
        for sequence in sequences:
            self.check(sequence)

    def check(self, sequence):
        assert self.states[sequence.state] == tuple(sequence.tokens)


@pytest.fixture(params=[{"num_blocks": 40}, {"memory_bytes": 64 * 30}], ids=["split", "arena"])
def engine(request):
    return Engine(**request.param)


def test_a_hit_ends_at_a_saved_state_and_the_rest_is_counted(engine):
    engine.serve(range(22))
    assert engine.serve(range(22)) == 20
    assert engine.serve([*range(22), 90]) == 22
    assert engine.serve([*range(14), 91, 92]) == 0
    assert engine.serve([*range(14), 93, 94]) == 12  # the fork was saved on its second visit
    assert engine.cache.stats().stateless_tokens == 1 + 14 + 2


def test_a_reply_is_reused_from_the_state_that_its_sequence_left_uncopied(engine):
    sequence = engine.prefill([1, 2, 3, 4, 5])
    for token in range(6, 11):
        engine.decode([sequence], [token])
    live = sequence.state
    engine.cache.release(sequence)
    last = [event for event in engine.events if type(event) is Checkpointed][-1]
    assert last.source == last.target == live
    assert engine.serve(range(1, 15)) == 10


def test_a_state_that_may_have_seen_an_uncommitted_token_is_not_saved(engine):
    sequence = engine.prefill([1, 2, 3, 4, 5])
    engine.cache.append([sequence], [6])
    engine.states[sequence.state] += (6,)
    engine.cache.release(sequence)
    assert engine.serve([1, 2, 3, 4, 5, 7]) == 4


def test_checkpoints_follow_boundaries_alignment_and_whole_media():
    aligned = (GROUPS[0], RecurrentGroup(shapes=[(2,)], dtypes="float32", alignment=6))
    sequence = Engine(aligned, num_blocks=40).cache.admit(range(50), boundaries=[30, 5, 13, 99])
    assert sequence.checkpoints == (12, 24, 48)
    cache = Engine(num_blocks=40, whole_media=True).cache
    assert cache.admit(range(22), media=[Media(9, 21, b"x")]).checkpoints == (8,)


def test_beams_share_a_state_until_they_write(engine):
    first = engine.prefill([1, 2, 3])
    beams = engine.cache.reorder([first], [0, 0, 0])
    assert len({beam.state for beam in beams}) == 1
    engine.decode(beams, [4, 5, 6])
    beams = engine.cache.reorder(beams, [2, 2, 0])
    engine.decode(beams, [7, 8, 9])
    assert len({beam.state for beam in beams}) == 3


@pytest.mark.parametrize("num_accepted", range(4))
def test_rejected_drafts_leave_the_state_of_the_last_accepted_token(engine, num_accepted):
    cache = engine.cache
    sequence = engine.prefill([1, 2, 3], reserve=Budget(max_new_tokens=8, draft_tokens=2))
    seen = engine.states[sequence.state]
    for state, token in zip(cache.extend(sequence, [4, 5, 6], draft=True)[1].tolist(), [4, 5, 6]):
        seen = engine.states[state] = (*seen, token)
    assert not cache.can_append([sequence])
    with pytest.raises(InvalidArgument, match="draft tokens with states of their own"):
        cache.append([sequence], [7])
    cache.truncate(sequence, 3 + num_accepted)
    cache.commit_all([sequence])
    engine.decode([sequence], [9])
    assert len(sequence.block_table(1)) == 1


def test_what_would_need_a_state_to_be_rewound_or_shared_is_refused(engine):
    sequence = engine.prefill([1, 2, 3])
    engine.cache.extend(sequence, [4, 5])
    with pytest.raises(InvalidArgument, match="cannot be rewound"):
        engine.cache.truncate(sequence, 4)
    with pytest.raises(InvalidArgument, match="commit all tokens first"):
        engine.cache.fork(sequence)


def test_states_come_back_from_the_host_and_pins_keep_them():
    engine = Engine(memory_bytes=64 * 6, host_bytes=64 * 40)
    engine.serve(range(100, 107))
    pin = engine.cache.pin(range(100, 107))
    for seed in range(5):
        engine.serve(range(10 * seed, 10 * seed + 9))
    assert engine.cache.lookup(range(10)).num_host_tokens
    assert [engine.serve(range(10 * seed, 10 * seed + 10)) for seed in range(5)] == [9] * 5
    assert (pin.num_tokens, engine.cache.lookup(range(100, 108)).num_host_tokens) == (7, 0)


def test_with_room_for_one_state_a_hit_takes_it_over():
    engine = Engine(memory_bytes=64 * 2)
    assert [engine.serve(range(length)) for length in (5, 9, 12)] == [0, 5, 9]


def test_capacity_counts_a_state_for_each_beam_and_draft():
    cache = Engine((GROUPS[0], STATES.model_copy(update={"num_blocks": 8})), num_blocks=40).cache
    assert cache.blocks_needed(9, beam_width=2, draft_tokens=2) == (4, 8)
    assert cache.available_tokens(beam_width=2, draft_tokens=2) > 0
    assert cache.available_tokens(beam_width=2, draft_tokens=3) == 0
    assert cache.add_dummy_sequences([1] * 9) is None
    assert len({dummy.state for dummy in cache.add_dummy_sequences([1] * 4, beam_width=2)}) == 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"groups": GROUPS[::-1]}, "can follow the attention groups"),
        ({"groups": GROUPS, "stable_tables": True}, "stable_tables does not go with"),
        ({"groups": [{}, {"shapes": [(2,)], "dtypes": "float5"}]}, "'float5' is not one of"),
        ({"groups": [{}, {"shapes": [(2,)] * 3, "dtypes": ["int8"] * 2}]}, "3 shapes but 2 dtypes"),
        ({"groups": [{}, {"shapes": [(1 << 30,) * 3], "dtypes": "int8"}]}, "would take over"),
    ],
)
def test_bad_configs_name_the_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        CacheConfig(num_blocks=8, **settings)


def test_cached_blocks_of_running_sequences_move_to_make_room_for_a_state():
    engine = Engine(memory_bytes=64 * 15)  # a chunk holds one state, or four blocks
    sequences = [engine.prefill([seed] * 4, store=not seed % 4) for seed in range(12)]
    running = sequences[::4]  # one in each of three chunks
    for sequence in sequences:
        if sequence not in running:
            engine.cache.release(sequence)
    dummies = engine.cache.add_dummy_sequences([4], beam_width=11)
    assert len({dummy.state for dummy in dummies}) == 11
    assert len({sequence.block_ids[0] // 4 for sequence in running}) == 1
