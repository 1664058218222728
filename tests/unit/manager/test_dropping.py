import pytest

from kvstate import AttentionGroup, CacheClosed, Media, ReuseScope
from tests.helpers import make_cache, run, span, start


def empty(cache):
    pass


def scope_with_no_blocks(cache):
    cache.admit([1], ReuseScope(salt="x"))


def deep_chain(cache):
    for depth in range(1, 1200):  # deeper than the interpreter's stack, with a branch at each level
        run(cache, [*[1] * depth, 2])


def many_branches(cache):
    for branch in range(500):
        run(cache, [1, branch + 2, 3])


@pytest.mark.parametrize("build", [empty, scope_with_no_blocks, deep_chain, many_branches])
def test_dropping_ends_in_every_state(build):
    cache = make_cache(2500, tokens_per_block=1, verify=build is not deep_chain)
    build(cache)
    cached = cache.num_cached_blocks
    assert sum(len(view.blocks) for view in cache.snapshot().runs) == cached
    assert (cache.release_subtree([1]), cache.release_subtree([1])) == (cached, 0)
    many_branches(cache)
    assert (cache.clear(), cache.clear()) == (1001, 0)
    run(cache, [1, 2])
    assert cache.match([1, 2, 3]) == 2
    cache.close()
    cache.close()
    assert cache.num_available_blocks == 2500
    with pytest.raises(CacheClosed, match="closed"):
        cache.admit([1])


@pytest.mark.parametrize(
    ("prefix", "dropped", "hits"),
    [
        ([], 5, (0, 0)),
        (span(1, 4), 5, (0, 0)),
        (span(1, 6), 4, (4, 4)),
        (span(1, 7), 2, (6, 12)),
        (span(1, 8), 2, (6, 12)),
        (span(1, 12), 1, (8, 12)),
        (span(1, 13), 0, (12, 12)),
        ([9], 0, (12, 12)),
    ],
)
def test_release_subtree_drops_from_the_block_that_completes_the_prefix(prefix, dropped, hits):
    cache = make_cache()
    other = [*span(1, 6), *span(51, 56)]
    run(cache, span(1, 12))
    run(cache, other)
    assert cache.release_subtree(prefix) == dropped
    assert (cache.match(span(1, 13)), cache.match([*other, 0])) == hits


def test_release_subtree_tells_media_apart():
    cache = make_cache()
    cat, dog = [Media(4, 8, b"cat")], [Media(4, 8, b"dog")]
    for media in (cat, dog):
        run(cache, span(1, 8), media=media)
    pin = cache.pin(span(1, 8), media=dog)
    assert cache.release_subtree(span(1, 8)) == 0
    assert cache.release_subtree(span(1, 8), media=cat) == 1
    assert not pin.is_released
    assert (cache.match(span(1, 9), media=cat), cache.match(span(1, 9), media=dog)) == (4, 8)


@pytest.mark.parametrize("groups", [[AttentionGroup()], [AttentionGroup(window=4)]])
def test_nothing_built_on_dropped_blocks_returns(groups):
    cache = make_cache(32, groups=groups)
    holder, waiting = start(cache, span(1, 14)), cache.admit(span(1, 20), ReuseScope())
    bystander = cache.admit(span(21, 28))
    table = holder.block_ids
    cache.release_subtree(span(1, 4))
    assert holder.block_ids == table
    cache.extend(holder, span(15, 20))
    for sequence in (holder, waiting, bystander):
        cache.commit(sequence)
        cache.release(sequence)
    assert (cache.match(span(1, 21)), cache.match(span(21, 29))) == (0, 8)
    assert cache.num_available_blocks == 32


def test_one_adapter_or_one_salt_goes_in_one_call():
    cache = make_cache(16, host_blocks=4)
    scopes = [ReuseScope(lora, salt) for lora in (None, "a", "x") for salt in (None, "x")]
    for scope in scopes:
        run(cache, span(1, 12), scope)
    assert cache.release_scopes(lora="a") == 6
    assert cache.release_scopes(salt="x") == 6
    assert [cache.match(span(1, 13), scope) for scope in scopes] == [12, 0, 0, 0, 12, 0]


def test_a_prefix_that_ends_before_a_media_item_drops_the_block_that_has_it():
    cache = make_cache()
    run(cache, span(1, 4), media=[Media(2, 4, b"cat")])
    assert cache.release_subtree([1, 2]) == 1
