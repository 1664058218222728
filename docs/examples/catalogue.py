"""A catalogue of known prompts: computed at start-up, pinned, and replaced when one changes."""

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel

PRODUCTS = {
    "tent": "Tent for two. Weighs 1.6 kg, has two doors and two porches. Costs 289 euros.",
    "stove": "Stove with a pot. Boils half a litre in 140 seconds. Costs 94 euros.",
    "lamp": "Lamp of 600 lumens. Charges by USB-C and has a red light. Costs 59 euros.",
}


def encode(text):
    """With a real tokenizer too, encode a description and a query apart, and join the tokens."""
    return list(text.encode())


def publish(paged, names):
    descriptions = [encode(PRODUCTS[name]) for name in names]
    paged.cache.pin_prompts(descriptions, lambda sequence: paged.forward([sequence]), names=names)


def search(paged, name, query):
    description = encode(PRODUCTS[name])
    prompt = description + encode(query)
    (answer,) = paged.generate([prompt], max_new_tokens=8)
    print(f"{name}: reused {answer.num_reused_tokens} of {len(prompt)} tokens")
    assert answer.num_reused_tokens >= len(description)
    plain = paged.model.generate(torch.tensor([prompt]), max_new_tokens=8)
    assert answer.tokens == plain[0, len(prompt) :].tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    small = GPT2Config(vocab_size=256, n_embd=48, n_layer=2, bos_token_id=None, eos_token_id=None)
    small.initializer_range = 0.3
    model = AutoModelForCausalLM.from_config(small).eval()

    with PagedModel(model, CacheConfig(num_blocks=40)) as paged:
        publish(paged, list(PRODUCTS))
        search(paged, "tent", " How heavy?")

        # Other traffic fills the pool several times over, but cannot evict what is pinned.
        paged.generate([[number] * 200 for number in range(10)], max_new_tokens=4)
        for name in PRODUCTS:
            search(paged, name, " What is the price?")

        # A changed description is a new prompt. The old one's blocks age out once unpinned.
        PRODUCTS["lamp"] = PRODUCTS["lamp"].replace("59", "49")
        paged.cache.unpin("lamp")
        publish(paged, ["lamp"])
        search(paged, "lamp", " What is the price?")
    print("Each answer equals plain transformers'")
