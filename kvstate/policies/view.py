"""What a policy from outside sees of a run. Nothing that it does to a view reaches the tree."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvstate.state.run import Key, Run


class ReadOnlyRun:
    """Has a run's fields, of which only `tag` can be set. A run keeps one view for life."""

    __slots__ = ("__run", "__weakref__")

    def __init__(self, run: Run) -> None:
        self.__run = run

    @classmethod
    def of(cls, run: Run) -> Any:
        if run.view is None:
            run.view = cls(run)
        return run.view

    @staticmethod
    def run_behind(view: object) -> Run:
        if not isinstance(view, ReadOnlyRun):
            raise TypeError(f"victim() must name a run, not {view!r:.60}")
        return view.__run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "sorted_keys":
            raise AttributeError(name)
        value = getattr(self.__run, name)
        return value[:] if name in ("blocks", "tokens") else value

    @property
    def parent(self) -> Any:
        return self.__run.parent and self.of(self.__run.parent)

    @property
    def children(self) -> "_Children":
        return _Children(self.__run)

    @property
    def tag(self) -> Any:
        return self.__run.tag

    @tag.setter
    def tag(self, value: Any) -> None:
        self.__run.tag = value


class _Children(Mapping[Key, ReadOnlyRun]):
    def __init__(self, run: Run) -> None:
        self.__children = run.children

    def __getitem__(self, key: Key) -> Any:
        return ReadOnlyRun.of(self.__children[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self.__children)

    def __len__(self) -> int:
        return len(self.__children)
