import random
from array import array
from itertools import permutations, product

import pytest
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from kvstate import Media, ReuseScope
from kvstate.router.wire.hashes import BlockHasher, scope_hash

ROOT = scope_hash(ReuseScope())


def chain(tokens, size=4, parent=ROOT, start=0, media=()):
    packed = array("i", tokens).tobytes()
    return list(map(int, BlockHasher(size).chain(parent, start, packed, media)))


def documented(tokens, size, scope, media):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    value = xxh3_64_intdigest(msgpack.encode([scope.lora, scope.salt]))
    for depth in range(len(tokens) // size):
        total = (depth + 1) * golden
        for j, token in enumerate(tokens[depth * size : (depth + 1) * size]):
            total += token * (mix((j + 1) * golden % 2**64) | 1)
        if items := [[m.start, m.end, m.digest] for m in media if m.start // size == depth]:
            total += xxh3_64_intdigest(msgpack.encode(items))
        value = (value + mix(total % 2**64)) % 2**64 | 2**63
        yield value


@pytest.mark.parametrize("size", [1, 3, 16, 512])
@pytest.mark.parametrize("count", [0, 1, 4, 5, 40])
def test_hashes_follow_their_definition_however_a_run_is_cut(size, count):
    rng, scope, media = random.Random(size), ReuseScope("a", "b"), [Media(0, 1, b"image")]
    tokens = [rng.randrange(2**31) for _ in range(size * count + size // 2)]
    hashes = chain(tokens, size, scope_hash(scope), 0, media)
    assert hashes == list(documented(tokens, size, scope, media))
    for cut in range(1, count, 7):
        rest = tokens[cut * size :]
        assert chain(rest, size, hashes[cut - 1], cut) == hashes[cut:]
        packed = array("i", rest).tobytes()
        assert BlockHasher(size).parent_of(hashes[cut], cut, packed, ()) == hashes[cut - 1]


def test_hashes_never_change():
    assert chain(range(1, 9)) == [14214755707330015775, 13595078930423402139]


def test_structured_prompts_do_not_collide():
    prompts = {
        *product((0, 1), repeat=12),
        *product((0, 2**30, 2**31 - 1, 7), repeat=4),
        *permutations((1, 23, 12, 3)),
        *(tuple(t for b in order for t in [b] * 4) for order in permutations(range(6))),
        *((0, 0, 0, a, 0, 0, 0, b) for a in range(60) for b in range(60)),
    }
    assert len({chain(prompt)[-1] for prompt in prompts}) == len(prompts)
    repeated = chain([0] * 400_000) + chain([7] * 400_000)
    assert len(set(repeated)) == len(repeated)


def test_scope_and_media_change_every_later_hash():
    names = [(None, None), ("x", None), (None, "x"), ("ab", "c"), ("a", "bc"), ("c", "ab")]
    images = [Media(0, 4, bytes(32)), Media(0, 4, bytes(16) + b"\1" + bytes(15))]
    images += [Media(1, 4, bytes(32)), Media(0, 3, bytes(32))]
    chains = [chain([0] * 8, parent=scope_hash(ReuseScope(*name))) for name in names]
    chains += [chain([0] * 8, media=[image]) for image in images]
    assert len({value for hashes in chains for value in hashes}) == 2 * len(chains)
