import random
from contextlib import suppress

import pytest
from msgspec import msgpack

from kvstate import UnreadableInput
from kvstate.router.wire.decoding import AllBlocksCleared, BlockRemoved, UnknownEvent, decode_batch
from tests.unit.router.peers import CLEARED, batch, removed, stored

HEAD = ["BlockStored", [7], 6, [1, 2, 3, 4], 4, None]


def only_event(event):
    [decoded] = decode_batch(batch(event)).events
    return decoded


def test_a_batch_that_vllm_wrote():
    payload = bytes.fromhex(
        "93cb3ff00000000000009183a474797065ac426c6f636b52656d6f766564ac626c6f636b5f6861736865739105"
        "a66d656469756da347505500"
    )
    decoded = decode_batch(payload)
    assert (decoded.time, decoded.events, decoded.rank) == (1, [BlockRemoved([5], "GPU", None)], 0)


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        (HEAD, {"medium": None, "lora": None, "group": None}),
        ([*HEAD[:5], 3], {"lora": "3"}),
        ([*HEAD, "GPU", "sql"], {"medium": "GPU", "lora": "sql"}),
        ([*HEAD, "GPU", {"cache_salt": "s"}], {"lora": None, "salt": "s"}),
        ([*HEAD, None, None, [["s"]], 1], {"extra_keys": [["s"]], "group": 1}),
        ([*HEAD, None, None, None, 1, "sliding_window", 32, "new"], {"window": 32, "salt": None}),
        (stored([7], 6, [1, 2, 3, 4], cache_salt="s", lora_name="a", new=1), {"salt": "s"}),
    ],
)
def test_every_shape_of_a_stored_event(event, fields):
    decoded = only_event(event)
    assert (decoded.hashes, decoded.parent, decoded.block_size) == ([7], 6, 4)
    assert (decoded.num_tokens, decoded.tokens()) == (4, [1, 2, 3, 4])
    assert {name: getattr(decoded, name) for name in fields} == fields


def test_the_other_events_in_both_shapes():
    events = [["BlockRemoved", [1]], ["BlockRemoved", [1], "CPU", 2, "kind"], ["AllBlocksCleared"]]
    events += [removed([1], medium="CPU", group_idx=2), CLEARED, ["New", 1], {"type": "New"}]
    on_host, cleared, new = BlockRemoved([1], "CPU", 2), AllBlocksCleared(), UnknownEvent("New")
    assert decode_batch(msgpack.encode([0, events])).events == [
        *(BlockRemoved([1], None, None), on_host, cleared, on_host, cleared, new, new)
    ]


def test_signed_unsigned_and_byte_hashes_agree():
    forms = [-2, 2**64 - 2, bytes(range(24)) + (2**64 - 2).to_bytes(8)]
    assert only_event(removed(forms)).hashes == [2**64 - 2] * 3
    assert {only_event(stored([1], form, [])).parent for form in forms} == {2**64 - 2}


@pytest.mark.parametrize("count", [0, 15, 16, 70_000])
def test_tokens_are_counted_without_being_decoded(count):
    assert only_event(stored([1], None, [5] * count)).num_tokens == count


def test_pairs_and_missing_tokens():
    pairs, missing = only_event(stored([1], None, [[1, 2]])), only_event(stored([1], None, None))
    assert (pairs.num_tokens, pairs.tokens(), missing.num_tokens, missing.tokens()) == (
        1,
        None,
        0,
        [],
    )


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"", "not a batch"),
        (b'{"type": 1}', "not a batch"),
        (batch(CLEARED)[:-3], "truncated"),
        (batch(CLEARED, 5), "event 1"),
        (batch([]), "event 0"),
        (batch({"type": "BlockRemoved"}), "block_hashes"),
        (batch(removed(["abc"])), "block_hashes"),
        (batch(stored([1], None, "text")), "token_ids"),
        pytest.param(b"\x92\x00" + b"\x91" * 100_000 + b"\x00", "nested|event 0", id="deep"),
        (b"\x92\x00\xdd\xff\xff\xff\xff", "length <= 2097152"),
    ],
)
def test_a_bad_payload_names_its_cause(payload, cause):
    with pytest.raises(UnreadableInput, match=cause):
        decode_batch(payload)


def test_damage_raises_nothing_but_unreadable_input():
    rng = random.Random(0)
    good = batch(
        stored([1], 2, [1, 2, 3, 4], extra_keys=[[["a", 1]]]), [*HEAD, "GPU"], removed([1])
    )
    refused = 3000
    for _ in range(3000):
        payload = bytearray(good)
        payload[rng.randrange(len(good))] = rng.randrange(256)
        with suppress(UnreadableInput):
            for event in decode_batch(bytes(payload)).events:
                getattr(event, "tokens", list)()
            refused -= 1
    assert 0 < refused < 3000
