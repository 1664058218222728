"""How adapters and tenants are named.

A salt keeps one tenant from probing another's cache, so output that is passed on has an alias in
its place. The alias is keyed by the log's random id, without which a short salt could be guessed.
It begins with the label of the tenant's quota, which is no secret.
"""

from collections.abc import Mapping
from hashlib import blake2b

from kvstate.log import LogHeader
from kvstate.model import ReuseScope


def without_salt(scope: ReuseScope, header: LogHeader, labels: Mapping[str, str]) -> ReuseScope:
    if scope.salt is None:
        return scope
    key = blake2b(header.log_id.encode()).digest()
    digest = blake2b(scope.salt.encode(), digest_size=4, key=key).hexdigest()
    return ReuseScope(scope.lora, f"{labels.get(scope.salt, '')}#{digest}")


def scope_text(scope: ReuseScope) -> str:
    parts = [f"{name}={value}" for name in ("lora", "salt") if (value := getattr(scope, name))]
    return " ".join(parts) or "unscoped"
