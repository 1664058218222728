"""How adapters and tenants are named.

A salt keeps one tenant from probing another's cache, so output that is passed on has an alias in
its place. The alias is keyed by the log's random id, without which a short salt could be guessed.
"""

from hashlib import blake2b

from kvstate.log import LogHeader
from kvstate.model import ReuseScope


def alias_of(scope: ReuseScope, header: LogHeader) -> str | None:
    if scope.salt is None:
        return None
    key = blake2b(header.log_id.encode()).digest()
    return f"#{blake2b(scope.salt.encode(), digest_size=4, key=key).hexdigest()}"


def without_salt(scope: ReuseScope, header: LogHeader) -> ReuseScope:
    return ReuseScope(scope.lora, alias_of(scope, header))


def scope_text(scope: ReuseScope) -> str:
    parts = [f"{name}={value}" for name in ("lora", "salt") if (value := getattr(scope, name))]
    return " ".join(parts) or "unscoped"
