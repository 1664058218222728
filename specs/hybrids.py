"""Tiny caches with one budget, a recurrent group or sparse windows, and random steps for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from kvstate import AttentionGroup, CacheConfig, RecurrentGroup
from specs.driver import Case
from specs.driver.stores import LAYER_BYTES
from specs.workload import FAMILIES, Workload

Choose: TypeAlias = Callable[[Sequence[Any]], Any]

# Each group's kind (full, window or state), and the size of its block in layers.
_ARENAS = ("f1 s2", "f1 w2", "f2 w3", "f3 w1", "f1 s3", "f2 s1", "f1 w2 s2", "w2 s1", "w1 f2", "f1")
_SPLITS = ("f1 s1", "f1 w1 s1", "f1 w1", "w1")


def groups_of(
    mix: str, tokens_per_block: int, window: int = 2, alignment: int = 1, **sizes: int
) -> list[AttentionGroup | RecurrentGroup]:
    """`sizes` are the last group's own."""
    groups: list[AttentionGroup | RecurrentGroup] = []
    for index, name in enumerate(names := mix.split(), 1):
        kind, layers = name[0], int(name[1:])
        own: dict[str, Any] = sizes if index == len(names) else {}
        if kind == "s":
            rows = layers * tokens_per_block  # of four floats, which a layer's token has too
            shapes = [(2, 2), (rows - 1, 4)] if rows > 1 else [(4,)]
            groups.append(
                RecurrentGroup(shapes=shapes, dtypes="float32", alignment=alignment, **own)
            )
        else:
            own = own | {"window": window if kind == "w" else None}
            groups.append(AttentionGroup(bytes_per_token=layers * LAYER_BYTES, **own))
    return groups


def in_chunks(chunks: int, more: int = 0, host: int = 0, **settings: Any) -> CacheConfig:
    """An arena of so many chunks, which can grow by `more`."""
    arena = CacheConfig(memory_bytes=1 << 20, **settings).layout.arena
    assert arena is not None
    sizes = {"memory_bytes": chunks, "max_memory_bytes": chunks + more, "host_bytes": host}
    return CacheConfig(**{name: n * arena.chunk_bytes for name, n in sizes.items()}, **settings)


def as_hybrid(case: Case, choose: Choose) -> Case:
    """The case with other groups and memory. It keeps each setting that goes with them."""
    settings, size = dict(case.config), case.config.tokens_per_block
    mix, is_split = choose([*((m, False) for m in _ARENAS), *((m, True) for m in _SPLITS)])
    window, alignment = choose([2, 3, 5]), choose([1, 1, 1, 2, 3])
    chunks, more, host = choose([6, 4, 5, 8, 3, 11]), choose([2, 0, 4]), choose([0, 3, 1, 6])
    is_dense = choose([False, False, False, True])
    settings["sparse_windows"] = not is_dense
    if "s" in mix:
        settings |= {"stable_tables": False, "shared_blocks": False, "kv_lookahead": 0}
    if is_split:
        own = (
            {}
            if settings["shared_blocks"]
            else {"num_blocks": settings["reserved_blocks"] + chunks}
        )
        groups = groups_of(mix, size, window, alignment, **own)
        return replace(case, config=CacheConfig(**settings | {"groups": groups}))
    for name in ("num_blocks", "host_blocks", "shared_blocks", "reserved_blocks"):
        del settings[name]
    for name in ("memory_bytes", "max_memory_bytes", "host_bytes"):
        del settings[name]
    settings["groups"] = groups_of(mix, size, window, alignment)
    return replace(case, config=in_chunks(chunks, more, host, **settings))


class HybridWorkload(Workload):
    """All the usual moves, and those of an engine with states, drafts and a changing budget."""

    def draw(self) -> Case:
        return as_hybrid(super().draw(), self.random.choice)

    def moves(self, family: str) -> Sequence[Callable[[Any], None]]:
        return [*FAMILIES[family], *_MORE.get(family, ())]

    def admit(self, **given: Any) -> None:
        if self.chance(4):
            given.setdefault("boundaries", [self.random.randint(1, 6) for _ in range(2)])
        if self.chance(4):
            given.setdefault("exact_chunk", True)
        super().admit(**given)

    def prefill(self) -> None:
        self.admit()
        if not self.driver.refused:
            index = len(self.driver.sequences) - 1
            for stop in self.driver.handle(index).checkpoints:
                if stop <= len(self.driver.sequences[index].labels) and not self.chance(6):
                    self.do("commit", sequence=index, num_tokens=stop)
            self.do("commit", sequence=index)

    def fork_committed(self) -> None:
        self.do("commit", sequence=(index := self.sequence()))
        self.do(self.random.choice(["fork", "fork", "hold"]), sequence=index)

    def finish(self) -> None:
        self.do("commit_all", batch=self.batch())
        self.release()

    def draft(self) -> None:
        count = self.random.randint(1, 3)
        if self.overlapped and self.chance(2):
            self.do("grow", batch=self.batch(), count=count, draft=True)
        else:
            self.do("extend", sequence=self.sequence(), tokens=self.tokens(count), draft=True)

    def speculate(self) -> None:
        self.do("commit", sequence=(index := self.sequence()))
        self.do("extend", sequence=index, tokens=self.tokens(self.random.randint(1, 3)), draft=True)
        shadow = self.driver.sequences[index]
        length = self.random.randint(shadow.shortest, shadow.length)
        self.do("truncate", sequence=index, length=length)
        self.do("commit", sequence=index)

    def resize(self) -> None:
        if (arena := self.driver.layout.arena) is not None:
            if self.driver.sequences and self.chance(2):
                self.do("commit_all", batch=list(range(len(self.driver.sequences))))
            self.do("resize", chunks=self.random.randint(1, arena.max_chunks))
            if self.chance(2):
                self.do("resize", chunks=self.random.choice([arena.num_chunks, arena.max_chunks]))


H = HybridWorkload
_MORE: dict[str, list[Callable[[HybridWorkload], None]]] = {
    "advance": [H.finish, H.resize],
    "decode": [H.draft, H.speculate, H.speculate],
    "branch": [H.fork_committed, H.fork_committed],
    "retain": [H.resize],
}
