import re
from pathlib import Path

import pytest
import torch
from msgspec import msgpack

from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.testing import Adapter, ManagerFault, Removed, Stored, Trial, check_manager
from tests.unit.testing.managers import Full, KVState, NoEvents, Small, variant

HEALTHY = {
    "kvstate": KVState,
    "kvstate with whole blocks": variant(KVState, partial_reuse=False),
    "oldest first": Small,
    "newest first": variant(Full, victim=-1),
    "duplicates and orphans": variant(Full, keeps_duplicates=True),
    "caches on admit": variant(Full, fault="stores before commit", caches_on_admit=True),
}
BROKEN = [
    (Small, "silent descendants", {"leak", "drift"}),
    (Small, "silent takeover", {"leak", "drift"}),
    (Small, "silent stores", {"drift"}),
    (Small, "removes twice", {"drift"}),
    (Small, "stores before commit", {"drift"}),
    (Small, "keeps aborted requests", {"leak"}),
    (Small, "ignores salts", {"wrong-hit", "drift"}),
    (Small, "crashes", {"crash"}),
    (Full, "evicts its own hit", {"overwrite"}),
    (Full, "reverses tables", {"wrong-hit"}),
    (Full, "miscounts", {"overwrite"}),
    (Full, "silent clear", {"drift"}),
    (Full, "clears nothing", {"wrong-hit"}),
    (NoEvents, "hits evicted blocks", {"wrong-hit"}),
    (NoEvents, "admits less than it matches", {"drift"}),
    (NoEvents, "keeps aborted requests", {"leak"}),
]


def fault_of(adapter, **options):
    with pytest.raises(ManagerFault) as caught:
        check_manager(adapter, **options)
    return caught.value


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_manager_passes_a_busy_run(name):
    coverage = check_manager(HEALTHY[name], examples=20)
    assert min(coverage.hits, coverage.refusals, coverage.removed_blocks) >= 10


@pytest.mark.parametrize("base", [KVState, Small])
def test_a_healthy_manager_without_events_passes(base):
    assert check_manager(variant(base, drain=Adapter.drain), examples=20).hits >= 10


@pytest.mark.parametrize(("base", "name", "checks"), BROKEN, ids=[row[1] for row in BROKEN])
def test_a_fault_is_found_and_a_short_script_repeats_it(base, name, checks):
    adapter = variant(base, fault=name)
    fault = fault_of(adapter)
    assert fault.check in checks
    assert len(fault.script.splitlines()) <= 6
    with pytest.raises(ManagerFault) as again:
        exec(fault.script, {"Trial": Trial, base.__name__: adapter})
    assert str(again.value) == str(fault)
    assert isinstance(fault.__cause__, KeyError) == (name == "crashes")


def test_tables_may_be_tensors_and_batches_any_buffer():
    adapter = variant(
        KVState,
        block_ids=lambda self, handle: torch.tensor(KVState.block_ids(self, handle)),
        drain=lambda self: bytearray(KVState.drain(self) or b""),
    )
    assert check_manager(adapter, examples=5).hits


def test_a_manager_that_never_caches_does_not_pass():
    assert fault_of(variant(Small, commit=lambda self, job: None), examples=5).check == "no-reuse"


def test_a_silent_partial_block_shows_when_the_pool_is_filled():
    """No hit depends on it, and a manager that does not announce all it holds stays in capacity."""

    def commit(self, job):
        self.events += [Stored(["part"], None, job.tokens)] * (job.tokens == [1])

    trial = Trial(variant(Small, commit=commit), num_blocks=2, tokens_per_block=2)
    trial.admit("a", [1])
    trial.commit("a")
    with pytest.raises(ManagerFault, match=r"\[leak\] .* yet \[1\] was never removed"):
        trial.finish()


def test_a_skipped_copy_on_write_is_found():
    trial = Trial(
        variant(KVState, block_ids=lambda self, handle: [0]), num_blocks=2, tokens_per_block=4
    )
    trial.admit("a", [1, 2])
    trial.commit("a")
    with pytest.raises(ManagerFault, match="b writes to block 0, which a reads"):
        trial.admit("b", [1, 3])


@pytest.mark.parametrize(
    ("events", "error", "message"),
    [
        ([Stored([1, 2], None, [5])], ManagerFault, "2 hashes are announced"),
        ([Stored([1], 9, [5])], ManagerFault, "under 9, which is not live"),
        ([Stored([1, 1], None, [5, 6])], ManagerFault, r"hash of \[5\] is announced for \[5, 6\]"),
        ([Removed([1])], ManagerFault, "that block is not live"),
        (msgpack.encode([0.0, [["BlockMoved"]], 0]), ManagerFault, "routers drop a batch"),
        (msgpack.encode([0.0, [["BlockRemoved", [1], "CPU"]], 0]), InvalidArgument, "one group on"),
        (b"\x01", UnreadableInput, "not a batch of KV events"),
        ([{"type": "BlockStored"}], InvalidArgument, "drain must give"),
    ],
)
def test_a_malformed_stream_is_named(events, error, message):
    adapter = variant(Small, drain=lambda self: events, caches_on_admit=True)
    with pytest.raises(error, match=message):
        Trial(adapter, num_blocks=2, tokens_per_block=1).admit("a", [5, 6])


@pytest.mark.parametrize(
    ("adapter", "options", "message"),
    [
        (Small(2, 2), {}, "a subclass of Adapter"),
        (variant(Adapter, __init__=Small.__init__), {}, "must define admit, commit, match"),
        (variant(Small, admit=lambda *_: "handle"), {}, "admit must give"),
        (variant(Small, admit=lambda *_: ("handle", None)), {}, "admit must count in integers"),
        (variant(Small, match=lambda *_: None), {}, "match must count in integers"),
        (variant(Small, num_available_blocks=lambda _: 1.5), {}, "blocks must count in integers"),
        (variant(Small, block_ids=lambda *_: [[0]]), {}, "block_ids must give one flat list"),
        (variant(Small, append=lambda *_: None), {}, "append must give True or False"),
        (Small, {"block_sizes": []}, "at least one size"),
        (Small, {"pool_sizes": [1 << 20]}, "num_blocks"),
        (Small, {"examples": 0}, "examples"),
    ],
)
def test_a_mistake_in_the_setup_is_named(adapter, options, message):
    with pytest.raises(InvalidArgument, match=message):
        check_manager(adapter, **options)


def test_every_manager_is_closed_even_after_a_fault():
    unclosed = set()

    class Counted(Small):
        fault = "removes twice"

        def __init__(self, *sizes):
            super().__init__(*sizes)
            unclosed.add(self)

        def close(self):
            unclosed.remove(self)

    fault_of(Counted)
    assert not unclosed


def test_the_manuals_adapter_passes():
    page = (Path(__file__).parents[3] / "docs/guides/test-kit.md").read_text()
    names = {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1], names)
    assert check_manager(names["MyAdapter"], examples=10).hits
