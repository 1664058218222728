"""Tenants' quotas under vLLM.

When vLLM is refused a block it preempts any tenant's request, or stops at the head of its queue. So
the cache is given only the floors, and a limit is kept by letting the tenant's next requests wait.
"""

from collections.abc import Iterable
from typing import Any

from kvstate import ConfigError, InvalidArgument, KVCacheManager
from kvstate.adapters.vllm.options import QuotaOptions
from kvstate.adapters.vllm.requests import salt_of


class Limits:
    def __init__(self, cache: KVCacheManager, quotas: Iterable[QuotaOptions], longest: int) -> None:
        self._longest = longest
        self._limits: dict[str | None, int] = {}
        self._charges: dict[str | None, dict[str, int]] = {}  # by request that has blocks
        self._full: set[str | None] = set()  # a request has had to wait since the last one ended
        for number, quota in enumerate(quotas):
            salt = salt_of(quota.salt)
            try:
                cache.set_quota(
                    salt, quota.floor_tokens, None, quota.lapse_after, label=quota.label
                )
            except InvalidArgument as error:
                raise ConfigError(f"quota {number} cannot be set: {error}") from None
            if quota.max_held_tokens is not None:
                self._limits[salt], self._charges[salt] = quota.max_held_tokens, {}

    def fit(self, request: Any) -> None:
        """Its reply ends at the limit, as it would at the model's length."""
        if (limit := self._limits.get(salt_of(request.cache_salt))) is not None:
            if request.num_prompt_tokens >= limit:
                raise InvalidArgument(
                    f"the prompt has {request.num_prompt_tokens:,} tokens, and its tenant may "
                    f"hold only {limit:,}, with the reply"
                )
            request.max_tokens = min(request.max_tokens, limit - request.num_prompt_tokens)

    def allow(self, request: Any) -> bool:
        """A tenant's requests keep their order, or its short ones would starve a long one."""
        charges = self._charges.get(salt := salt_of(request.cache_salt)) if self._limits else None
        if not charges or request.request_id in charges:
            return True
        if sum(charges.values()) + self._most(request) > self._limits[salt]:
            self._full.add(salt)
        return salt not in self._full

    def begin(self, request: Any) -> None:
        if self._limits and (charges := self._charges.get(salt_of(request.cache_salt))) is not None:
            charges[request.request_id] = self._most(request)

    def end(self, request: Any) -> None:
        if self._limits:
            self._charges.get(salt := salt_of(request.cache_salt), {}).pop(request.request_id, None)
            self._full.discard(salt)

    def _most(self, request: Any) -> int:
        return int(min(request.num_prompt_tokens + request.max_tokens, self._longest))
