"""How the kit fails."""

from typing import Literal, TypeAlias

from kvstate.errors import KVStateError

Check: TypeAlias = Literal["leak", "wrong-hit", "drift", "overwrite", "crash", "no-reuse"]


class ManagerFault(KVStateError, AssertionError):
    """The manager failed `check`. `script` is Python that repeats the failure."""

    def __init__(self, check: Check, detail: str, script: str = "") -> None:
        super().__init__(check, detail, script)
        self.check = check
        self.detail = detail
        self.script = script

    def __str__(self) -> str:
        return f"[{self.check}] {self.detail}\n\n{self.script}".rstrip()
