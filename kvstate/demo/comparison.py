"""Cache the catalogue, answer each search with and without it, and replay the log."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import torch

from kvstate.adapters.transformers import PagedModel
from kvstate.config import CacheConfig
from kvstate.demo.catalogue import PRODUCTS, SEARCHES, Search, briefing
from kvstate.demo.models import TextModel
from kvstate.log import replay
from kvstate.stores import Store

_NEW_TOKENS = 24
_TOKENS_PER_BLOCK = 16
_BLOCKS_PER_BEAM = 3  # for its tail of the prompt and its new tokens
_STORE_SECONDS = 30.0
_TIMINGS = 2  # of which the best counts, since other work on the machine only ever adds time


@dataclass(frozen=True, slots=True)
class Answer:
    product: str
    query: str
    text: str
    prompt_tokens: int
    reused_tokens: int
    plain_seconds: float  # to the first token
    cached_seconds: float
    identical: bool
    store_tokens: int  # of the reused ones


@dataclass(frozen=True, slots=True)
class Outcome:
    answers: list[Answer]
    catalogue_tokens: int
    events: int
    log_rebuilds_tree: bool
    catalogue_seconds: float  # to load or compute it
    catalogue_is_saved: bool

    @property
    def identical(self) -> bool:
        return all(answer.identical for answer in self.answers)

    @property
    def prompt_tokens(self) -> int:
        return sum(answer.prompt_tokens for answer in self.answers)

    @property
    def reused_tokens(self) -> int:
        return sum(answer.reused_tokens for answer in self.answers)

    @property
    def store_tokens(self) -> int:
        return sum(answer.store_tokens for answer in self.answers)

    @property
    def speedup(self) -> float:
        plain = sum(answer.plain_seconds for answer in self.answers)
        return plain / sum(answer.cached_seconds for answer in self.answers)


def run_demo(
    text_model: TextModel,
    *,
    beams: int,
    log: Path,
    progress: Callable[[str], None],
    store: Store | None = None,
) -> Outcome:
    known = [_known_part(text_model, product) for product in PRODUCTS]
    num_tokens = sum(map(len, known))
    # Pins may hold half of a pool; the other half is for the searches.
    num_blocks = 2 * (num_tokens // _TOKENS_PER_BLOCK + len(known)) + beams * _BLOCKS_PER_BEAM
    config = CacheConfig(num_blocks=num_blocks, tokens_per_block=_TOKENS_PER_BLOCK)
    with PagedModel(text_model.model, config, log=log, store=store) as paged:
        progress(f"Caching {len(known)} product descriptions ({num_tokens:,} tokens)")
        began = time.perf_counter()
        loaded = dict(zip(PRODUCTS, _load(paged, known)))
        paged.cache.pin_prompts(known, lambda new: paged.forward([new]), names=list(PRODUCTS))
        seconds = time.perf_counter() - began
        is_saved = _save_pins(paged)
        answers = []
        for search in SEARCHES:
            progress(f"Searching: {search.query}")
            answers.append(_answer(text_model, paged, search, beams, loaded[search.product]))
        live = paged.cache.snapshot()
    rebuilt = replay(log, until=live.last_event).snapshot()
    return Outcome(answers, num_tokens, live.last_event + 1, rebuilt == live, seconds, is_saved)


def _load(paged: PagedModel, prefixes: list[list[int]]) -> list[int]:
    """How many tokens of each the store had. A hit leaves out a prompt's last token."""
    prompts = [[*prefix, 0] for prefix in prefixes]
    if paged.store is not None:
        for prompt in prompts:
            paged.store.prefetch(prompt, deadline=_STORE_SECONDS).finish()
    return list(map(paged.cache.match, prompts))


def _save_pins(paged: PagedModel) -> bool:
    """The store is then closed, or a later run would find the searches in it too."""
    if (store := paged.store) is None:
        return False
    with store:
        for pin in paged.cache.pins:
            store.save(pin)
        return store.flush(_STORE_SECONDS)


def _known_part(text_model: TextModel, product: str) -> list[int]:
    """The tokens that a product's prompts begin with, whatever the query."""
    one, other = (text_model.prompt(briefing(product), query) for query in ("a", "b"))
    return one[: sum(1 for _ in takewhile(bool, map(eq, one, other)))]


def _answer(
    text_model: TextModel, paged: PagedModel, search: Search, beams: int, num_loaded: int
) -> Answer:
    prompt = text_model.prompt(briefing(search.product), search.query)
    model, row = text_model.model, torch.tensor([prompt])
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    def plain(**options: Any) -> Any:
        mask = torch.ones_like(row)
        return model.generate(
            row, attention_mask=mask, do_sample=False, pad_token_id=ends[0], **options
        )

    def cached(**options: Any) -> Any:
        return paged.generate([prompt], do_sample=False, pad_token_id=ends[0], **options)

    # With one beam, or plain transformers would be charged for the prompt once for each. Storing
    # nothing keeps one timing from serving the next.
    plain_seconds = _best_time(lambda: plain(max_new_tokens=1, num_beams=1))
    cached_seconds = _best_time(lambda: cached(max_new_tokens=1, num_beams=1, store=False))
    options = {"max_new_tokens": _NEW_TOKENS, "num_beams": beams, "num_return_sequences": beams}
    completions = cached(**options)
    expected = [_until_end(tokens, ends) for tokens in plain(**options)[:, len(prompt) :].tolist()]
    return Answer(
        *search,
        text_model.text(completions[0].tokens),
        len(prompt),
        completions[0].num_reused_tokens,
        plain_seconds,
        cached_seconds,
        [completion.tokens for completion in completions] == expected,
        min(num_loaded, completions[0].num_reused_tokens),
    )


def _until_end(tokens: list[int], ends: list[int | None]) -> list[int]:
    return next((tokens[: at + 1] for at, token in enumerate(tokens) if token in ends), tokens)


def _best_time(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=_TIMINGS))
