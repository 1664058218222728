"""Speculative decoding: a small model drafts tokens, and the target checks them in one pass.

Each model has a manager and a pool of its own. Drafts stay uncommitted until they are checked, and
rejected ones are truncated first, so their KV never enters either cache.
"""

import copy

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvstate import Budget, CacheConfig
from kvstate.adapters.transformers import PagedModel

DRAFTS = 3


def propose(draft, sequence):
    """Extend the draft model's sequence with its own guesses, and return them."""
    guesses = [int(draft.forward([sequence]).argmax())]
    draft.cache.commit(sequence)  # all tokens so far are certain
    while len(guesses) < DRAFTS:
        draft.cache.extend(sequence, guesses[-1:])
        guesses.append(int(draft.forward([sequence], num_tokens=1).argmax()))
    return guesses


def verify(target, sequence, guesses):
    """The guesses that the target agrees with, and then a token of its own."""
    target.cache.extend(sequence, guesses)
    choices = target.forward([sequence], all_logits=True)[-DRAFTS - 1 :].argmax(-1).tolist()
    agreed = next((index for index in range(DRAFTS) if guesses[index] != choices[index]), DRAFTS)
    return choices[: agreed + 1]


def settle(cache, sequence, tokens):
    """Keep the KV of all certain tokens that have some, and add the others for the next pass."""
    cache.truncate(sequence, min(sequence.num_tokens, len(tokens) - 1))
    cache.commit(sequence)
    cache.extend(sequence, tokens[sequence.num_tokens :])


def generate(target, draft, prompt, num_new_tokens):
    # With blocks reserved for the worst case, nothing below can run out of them. The last round
    # may pass the end by as many tokens as it drafts.
    budget = Budget(max_new_tokens=num_new_tokens, draft_tokens=DRAFTS)
    main, side = (paged.cache.admit(prompt, reserve=budget) for paged in (target, draft))
    tokens, end, accepted = list(prompt), len(prompt) + num_new_tokens, []
    while len(tokens) < end:
        certain = verify(target, main, propose(draft, side))
        accepted.append(len(certain) - 1)
        tokens += certain
        settle(target.cache, main, tokens)
        settle(draft.cache, side, tokens)
    target.cache.release(main)
    draft.cache.release(side)
    return tokens[:end], accepted


if __name__ == "__main__":
    torch.manual_seed(0)
    small = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, eos_token_id=None)
    small.update({"num_hidden_layers": 4, "initializer_range": 0.06})
    model = AutoModelForCausalLM.from_config(small).eval()
    for weights in model.model.layers[-1].parameters():
        weights.data *= 0.6  # the last layer matters less, so a model without it is often right
    shallow = copy.deepcopy(model)
    del shallow.model.layers[-1]
    shallow.config.num_hidden_layers -= 1

    config, prompt = CacheConfig(num_blocks=20, tokens_per_block=4), list(range(30, 55))
    with PagedModel(model, config) as target, PagedModel(shallow, config) as draft:
        tokens, accepted = generate(target, draft, prompt, 48)
        print(f"48 tokens took {len(accepted)} passes of the target; drafts accepted: {accepted}")
        assert {0, DRAFTS} <= set(accepted)
        assert target.cache.match(tokens) == len(tokens) - 1
    assert tokens == model.generate(torch.tensor([prompt]), max_new_tokens=48)[0].tolist()
    print("The output equals that of the target alone")
