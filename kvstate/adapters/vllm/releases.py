"""All that differs between vLLM 0.33 and 0.35."""

from typing import Any, Final

import vllm

_IS_0_33: Final = vllm.__version__.startswith("0.33.")


def collects_stats(scheduler: Any) -> bool:
    return bool(scheduler.log_stats if _IS_0_33 else scheduler.collect_stats)


def hit_limit(request: Any) -> int | None:
    """The most tokens that a request may reuse: prompt logprobs need their rows computed."""
    if _IS_0_33:
        return 0 if request.skip_reading_prefix_cache else None
    limit: int | None = request.prefix_cache_hit_limit
    return limit


def kv_lookahead(config: Any) -> int:
    """How many of the tokens after a position the drafter's KV there depends on."""
    drafts = config.speculative_config
    if drafts is None:
        return 0
    if _IS_0_33:
        return int(config.num_prefill_lookahead_tokens) if drafts.needs_eagle_block_drop() else 0
    return int(drafts.speculator_config.num_hash_lookahead_tokens)


def is_cacheable(group: Any) -> bool:
    """Whether a group of layers can take its KV from the cache, with nothing replayed."""
    facts = group.kv_cache_spec if _IS_0_33 else group
    return bool(facts.prefix_cacheable) and not facts.prefix_replay_tokens


def specs_of(group: Any) -> tuple[Any, ...]:
    return (group.kv_cache_spec,) if _IS_0_33 else tuple(group.distinct_specs)


def window_of(group: Any) -> int:
    """A sliding-window group's window, with the tokens that a drafter needs behind it."""
    facts = group.kv_cache_spec if _IS_0_33 else group.manager_config.params
    return int(facts.sliding_window + facts.extra_retained_tokens)
