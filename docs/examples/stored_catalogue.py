"""A catalogue ten times the size of the pool, kept in a store and scored after a restart.

One process computes each product's prompt once, and ends. Another scores each product against a
search that it has not seen with it, and compares the logits with those of plain transformers.
"""

import argparse
import multiprocessing
import random
import time
from statistics import median
from tempfile import TemporaryDirectory

import torch

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel
from kvstate.demo.models import load

KINDS = ["tent", "stove", "lamp", "rucksack", "jacket", "mattress", "kettle", "hammock"]
TRAITS = ["light", "sturdy", "compact", "warm", "waterproof", "quiet", "cheap", "roomy"]
USES = ["hiking", "climbing", "cycling", "fishing", "skiing", "sailing", "camping", "travel"]


def description(number):
    rng = random.Random(number)
    traits, uses, pick = rng.sample(TRAITS, 3), rng.sample(USES, 3), rng.randrange
    return (
        f"Item {number}: a {traits[0]}, {traits[1]} and {traits[2]} {rng.choice(KINDS)} for "
        f"{uses[0]}, {uses[1]} and {uses[2]}. It weighs {pick(50, 3000)} g and packs down to "
        f"{pick(10, 60)} by {pick(5, 30)} cm. It costs {pick(9, 400)} euros, comes in {pick(2, 7)} "
        f"colours and has a warranty of {pick(2, 6)} years. Of {pick(20, 900)} buyers, "
        f"{pick(60, 99)}% would buy it again."
    )


def start(options):
    """The model with its store, how to encode text, and the products' prompts."""
    torch.set_num_threads(1)
    loaded = load(options.model)

    def encode(text):  # a description and a search are encoded apart, and the tokens joined
        if loaded.tokenizer is None:
            return list(text.encode())
        return loaded.tokenizer.encode(text, add_special_tokens=False)

    products = [encode(description(number)) for number in range(options.products)]
    config = CacheConfig(num_blocks=sum(map(len, products)) // 16 // 10)
    paged = PagedModel(loaded.model, config, store=options.store)
    paged.store.deadline = 60  # a batch job would rather wait for a busy disk than recompute
    return paged, encode, products


def publish(options):
    paged, _, products = start(options)
    with paged:
        for first in range(0, len(products), 50):
            paged.generate(products[first : first + 50], max_new_tokens=1)
            assert paged.store.flush()  # a bulk load waits for its writes, so that none is dropped


def score(options):
    paged, encode, products = start(options)
    rng, from_store, recomputed = random.Random(), [], []
    with paged, torch.no_grad():
        for product in rng.sample(products, len(products)):
            prompt = product + encode(f" Good for {rng.choice(USES)}?")
            began = time.perf_counter()
            (answer,) = paged.generate([prompt], max_new_tokens=1, output_logits=True, store=False)
            from_store.append(time.perf_counter() - began)
            plain = paged.model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1]
            recomputed.append(time.perf_counter() - began - from_store[-1])
            assert answer.num_reused_tokens >= len(product)
            torch.testing.assert_close(answer.logits[0], plain, atol=1e-3, rtol=0)
        pool_tokens = 16 * paged.cache.config.num_blocks
    print(f"{len(products):,} products have {sum(map(len, products)):,} tokens", end="")
    print(f", and the pool holds {pool_tokens:,}. Each was a hit, with equal logits.")
    print(f"First token: {median(from_store) * 1e3:.1f} ms from the store", end="")
    print(f", {median(recomputed) * 1e3:.1f} ms recomputed (medians)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", type=int, default=2000)
    parser.add_argument("--model", default="tiny", help="a name on the Hub, or a folder")
    parser.add_argument("--store", help="by default, a temporary folder")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        options.store = options.store or folder
        publisher = multiprocessing.get_context("spawn").Process(target=publish, args=[options])
        publisher.start()
        publisher.join()
        assert publisher.exitcode == 0
        score(options)
