"""`BatchTables` as an engine keeps them, compared with the model's tables after every step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

from kvstate import KVCacheManager, SequenceHandle
from kvstate.gpu import Batch, BatchTables
from kvstate.model import NO_BLOCK
from specs.driver import states
from specs.driver.failures import Check, require
from specs.driver.rig import Rig
from specs.driver.shadow import Shadow

MOST_ROWS, LONGEST = 8, 48  # sequences beyond these are left out of the batch


class _Undisturbed:
    """The cache, except that the tables' question applies no deadline: observers change nothing."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache

    def can_append(self, *_: object) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class TableWatcher:
    """One set of tables has all sequences in every step; the other sees only decode steps."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._all, self._decoding = self._new_tables(False), self._new_tables(True)

    def restart(self, snapshot: object) -> None:
        self._all.close()
        self._all = self._new_tables(True)

    def follow(self, events: object, snapshot: object) -> None:
        rig = self._rig
        if members := _fitting(rig.sequences):
            batch = self._all.update(_handles(members))
            self._compare(batch, members, [m.num_committed for m in members], self._all.ragged)
        if rig.appended is not None and _fitting(members := rig.appended[0]) == members:
            batch = self._decoding.decode(_handles(members), rig.appended[1])
            self._compare(batch, members, [m.length - 1 for m in members], True)

    def _new_tables(self, ragged: bool) -> BatchTables:
        return BatchTables(
            _Undisturbed(self._rig.cache),
            max_sequences=MOST_ROWS,
            max_tokens=MOST_ROWS * LONGEST,
            max_length=LONGEST,
            ragged=ragged,
        )

    def _compare(
        self, batch: Batch, members: list[Shadow], starts: list[int], ragged: bool
    ) -> None:
        rig, size = self._rig, self._rig.layout.tokens_per_block
        ends, width = [member.length for member in members], -(-LONGEST // size)
        spans = list(map(range, starts, ends))
        tables = [  # where no block is held, the pool's block of zeros
            [[group.num_blocks if b == NO_BLOCK else b for b in rig.tables(m)[g]] for m in members]
            for g, group in zip(rig.attention, rig.layout.groups)
        ]
        expected: dict[str, list[Any]] = {
            "seq_lens": ends,
            "query_starts": [0, *accumulate(map(len, spans))],
            "positions": [at for span in spans for at in span],
            "block_table": [
                [(row + [group.num_blocks] * width)[:width] for row in rows]
                for rows, group in zip(tables, rig.layout.groups)
            ],
            "slot_mapping": [
                [
                    -1
                    if row[at // size] == group.num_blocks
                    else row[at // size] * size + at % size
                    for row, span in zip(rows, spans)
                    for at in span
                ]
                for rows, group in zip(tables, rig.layout.groups)
            ],
        }
        if rig.has_states:
            after = [
                states.after(rig, m, range(at, m.length + 1)) for m, at in zip(members, starts)
            ]
            expected["states"] = [row[0] for row in after]
            expected["slot_mapping"].append([state for row in after for state in row[1:]])
        if ragged:
            counts = [-(-end // size) for end in ends]  # without spare blocks
            expected["indptr"] = indptr = [0, *accumulate(counts)]
            expected["last_page_len"] = [(end - 1) % size + 1 for end in ends]
            joined = [[b for row, n in zip(rows, counts) for b in row[:n]] for rows in tables]
            _same("indices", batch.indices[:, : indptr[-1]].tolist(), joined)
        for name, values in expected.items():
            _same(name, getattr(batch, name).tolist(), values)


def _fitting(shadows: Sequence[Shadow]) -> list[Shadow]:
    return [shadow for shadow in shadows if shadow.length <= LONGEST][:MOST_ROWS]


def _handles(shadows: Sequence[Shadow]) -> list[SequenceHandle]:
    return [cast(SequenceHandle, shadow.handle) for shadow in shadows]


def _same(name: str, found: object, expected: object) -> None:
    require(found == expected, Check.TABLES_AGREE, "{} is {}, not {}", name, found, expected)
