"""The prompts of a call to `generate`, parted from their padding."""

import warnings
from collections.abc import Iterable
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kvstate.adapters.transformers.options import Options
from kvstate.adapters.transformers.runner import Runner
from kvstate.arguments import check_request_id, pack_prompt
from kvstate.config import Settings
from kvstate.errors import InvalidArgument, InvalidTokens
from kvstate.model import ReuseScope, unpack_tokens
from kvstate.model.terms import check_count
from kvstate.planning.retention import Retention


class Prompt(NamedTuple):
    given: list[int]  # with its padding, wherever that was
    tokens: list[int]  # what the model sees
    padding: list[int]
    boundaries: tuple[int, ...] = ()  # in `tokens`, where a later prompt is likely to part from it
    scope: ReuseScope | None = None
    retention: Retention | None = None
    request_id: str | None = None


def read_prompts(rows: Any, masks: Any, options: Options, runner: Runner) -> list[Prompt]:
    """Without masks, an array's padding is found as transformers finds it, and a list has none."""
    is_array = isinstance(rows, Tensor | np.ndarray)
    rows = _rows_of(rows, InvalidTokens, "prompts must be a list of token lists")
    if masks is not None:
        masks = _rows_of(masks, InvalidArgument, "attention_mask must be a list of rows")
        if len(masks) != len(rows):
            raise InvalidArgument(f"attention_mask has {len(masks)} rows for {len(rows)} prompts")
    pad = options.pad_token
    evident_pad = pad if is_array and pad not in options.end_tokens else None
    prompts = []
    for index, row in enumerate(rows):
        try:
            given = unpack_tokens(pack_prompt(row, runner.cache.config.max_tokens))
            if masks is None:
                mask = [token != evident_pad for token in given]
            else:
                mask = _checked_mask(masks[index], index, len(given))
            tokens = [token for token, is_seen in zip(given, mask) if is_seen]
            if not tokens:
                raise InvalidTokens("it is all padding")
            runner.check_tokens(tokens, len(tokens))
        except InvalidTokens as error:
            raise InvalidTokens(f"prompt {index} of the list of prompts: {error}") from None
        padding = [token for token, is_seen in zip(given, mask) if not is_seen]
        prompts.append(Prompt(given, tokens, padding))
    if masks is None and _look_padded([prompt.tokens for prompt in prompts], pad):
        warnings.warn(
            f"these prompts look padded with token {pad}, which the model will attend to; "
            "give their attention_mask",
            stacklevel=3,
        )
    return prompts


def with_boundaries(prompts: list[Prompt], named: Any) -> list[Prompt]:
    """Give each prompt the caller's boundaries, and the places where another one parts from it."""
    rule = "boundaries must have a list of positions for each prompt"
    rows = [()] * len(prompts) if named is None else _rows_of(named, InvalidArgument, rule)
    if len(rows) != len(prompts):
        raise InvalidArgument(f"{rule}, not {len(rows)} for {len(prompts)}")
    marked = []
    for prompt, row, forks in zip(prompts, rows, _forks([each.tokens for each in prompts])):
        positions = _rows_of(row, InvalidArgument, rule)
        own = {check_count("a boundary", at, 0, len(prompt.tokens)) for at in positions}
        marked.append(prompt._replace(boundaries=tuple(sorted((own | forks) - {0}))))
    return marked


def _forks(rows: list[list[int]]) -> list[set[int]]:
    """The lengths that each row shares with others. In sorted order, neighbours tell them all."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    forks: list[set[int]] = [set() for _ in rows]
    for direction in (order, order[::-1]):
        shared: set[int] = set()
        for before, index in pairwise(direction):
            length = sum(takewhile(bool, map(eq, rows[before], rows[index])))
            shared = {min(each, length) for each in shared} | {length}
            forks[index] |= shared
    return forks


def with_terms(prompts: list[Prompt], scope: Any, retention: Any, request_ids: Any) -> list[Prompt]:
    """Each is a list with an item for each prompt. One scope or retention stands for all."""

    def each(name: str, given: Any, kind: type | None = None) -> list[Any]:
        if given is None or (kind is not None and isinstance(given, kind)):
            return [given] * len(prompts)
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Settings)
        items = list(given) if is_list else []
        if not is_list or len(items) != len(prompts):
            one = f"a {kind.__name__}, or " if kind else ""
            raise InvalidArgument(f"{name} must be {one}a list with one for each of the prompts")
        if kind and not all(item is None or isinstance(item, kind) for item in items):
            raise InvalidArgument(f"each {name} must be a {kind.__name__} or None")
        return items

    names = [x if x is None else check_request_id(x) for x in each("request_ids", request_ids)]
    terms = zip(each("scope", scope, ReuseScope), each("retention", retention, Retention), names)
    return [
        prompt._replace(scope=own_scope, retention=own_retention, request_id=name)
        for prompt, (own_scope, own_retention, name) in zip(prompts, terms, strict=True)
    ]


def _rows_of(batch: Any, error: type[Exception], rule: str) -> list[Any]:
    batch = _on_host(batch)
    if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
        raise error(f"{rule}, not {batch!r:.60}")
    return [_on_host(row) for row in batch]


def _on_host(values: Any) -> Any:
    return values.cpu() if isinstance(values, Tensor) else values


def _checked_mask(row: Any, index: int, length: int) -> list[bool]:
    mask = row.tolist() if isinstance(row, Tensor | np.ndarray) else row
    if not (
        isinstance(mask, list | tuple)
        and len(mask) == length
        and all(flag in (0, 1) for flag in mask)
    ):
        raise InvalidArgument(
            f"row {index} of attention_mask must have a 0 or a 1 for each of {length} tokens"
        )
    return list(map(bool, mask))


def _look_padded(rows: list[list[int]], pad: int | None) -> bool:
    """Rows of one length, of which some but not all begin or end with the padding token."""
    return len(set(map(len, rows))) == 1 and any(
        len({row[edge] == pad for row in rows}) == 2 for edge in (0, -1)
    )
