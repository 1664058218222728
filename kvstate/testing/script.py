"""An example as data, which prints as the Python that repeats it."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """A call of one of `Trial`'s methods. A request's name comes first among the arguments."""

    method: str
    arguments: tuple[Any, ...] = ()

    def __str__(self) -> str:
        shown = (repr(argument) for argument in self.arguments if argument is not None)
        return f"trial.{self.method}({', '.join(shown)})"


class Script(NamedTuple):
    adapter: type[Any]
    num_blocks: int
    tokens_per_block: int
    steps: list[Step]

    def __str__(self) -> str:
        sizes = f"num_blocks={self.num_blocks}, tokens_per_block={self.tokens_per_block}"
        return "\n".join(
            [f"trial = Trial({self.adapter.__name__}, {sizes})", *map(str, self.steps)]
        )
