"""Continuous batching with chunked prefill and preemption, in a pool too small for its load.

Each step has a budget of tokens. Running requests are served first, oldest first, and new ones get
what is left. When the pool is full the youngest request is preempted: released, and admitted again
later with the tokens that it has so far. Whatever of it is still cached is then reused.
"""

import random
from collections import deque
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvstate import CacheConfig, OutOfBlocks, RequestTooLarge, SequenceHandle
from kvstate.adapters.transformers import PagedModel

STEP_TOKENS = 24


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the output too
    final_length: int
    sequence: SequenceHandle | None = None


class Scheduler:
    def __init__(self, paged):
        self.paged, self.cache = paged, paged.cache
        self.waiting, self.running = deque(), []
        self.preemptions = self.chunks = 0

    def submit(self, request):
        """A request that could not finish alone would be preempted for ever, so refuse it now."""
        (needed,) = self.cache.blocks_needed(request.final_length - 1)
        if needed > self.cache.config.num_blocks:
            raise RequestTooLarge(needed, self.cache.config.num_blocks)
        self.waiting.append(request)

    def step(self):
        batch = self.schedule()
        sequences = [request.sequence for request in batch]
        next_tokens = self.paged.forward(sequences).argmax(-1).tolist()
        self.cache.commit_all(sequences)
        for request, token in zip(batch, next_tokens, strict=True):
            if request.sequence.num_tokens < len(request.tokens):
                self.chunks += 1  # more of its prompt follows, so it has no use for the token
                continue
            request.tokens.append(token)
            if len(request.tokens) == request.final_length:
                self.running.remove(request)
                self.cache.release(request.sequence)

    def schedule(self):
        """Give blocks to this step's tokens, and return the requests that have some."""
        batch, budget = [], STEP_TOKENS
        while budget and len(batch) < len(self.running):
            request = self.running[len(batch)]
            chunk = request.tokens[request.sequence.num_tokens :][:budget]  # one token, in decode
            try:
                self.cache.extend(request.sequence, chunk)
            except OutOfBlocks:  # nothing has changed, so make room and try again
                self.preempt(self.running.pop())
            else:
                batch.append(request)
                budget -= len(chunk)
        # Asking for the whole prompt keeps out a request that would be preempted halfway.
        while budget and self.waiting and self.cache.can_admit(self.waiting[0].tokens):
            request = self.waiting.popleft()
            is_new = request.sequence is None  # a resumed one would inflate the hit rate
            request.sequence = self.cache.admit(request.tokens, chunk_tokens=budget, counted=is_new)
            self.running.append(request)
            batch.append(request)
            budget -= request.sequence.num_tokens - request.sequence.num_reused_tokens
        return batch

    def preempt(self, request):
        self.cache.release(request.sequence)
        self.waiting.appendleft(request)
        self.preemptions += 1


if __name__ == "__main__":
    torch.manual_seed(0)
    small = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, eos_token_id=None)
    small.update({"num_hidden_layers": 2, "initializer_range": 0.3})
    model = AutoModelForCausalLM.from_config(small).eval()

    chance = random.Random(0)
    system = chance.choices(range(256), k=20)
    prompts = [system + chance.choices(range(256), k=chance.randint(5, 50)) for _ in range(10)]
    requests = [Request(list(prompt), len(prompt) + chance.randint(15, 40)) for prompt in prompts]

    with PagedModel(model, CacheConfig(num_blocks=20, tokens_per_block=8)) as paged:
        scheduler, arrivals = Scheduler(paged), deque(requests)
        while arrivals or scheduler.waiting or scheduler.running:
            if arrivals:
                scheduler.submit(arrivals.popleft())
            scheduler.step()
        load = sum(request.final_length for request in requests)
        print(f"{load} tokens went through a pool of {20 * 8}")
        print(f"{scheduler.chunks} partial prefills, {scheduler.preemptions} preemptions")
        assert scheduler.chunks
        assert scheduler.preemptions
        assert paged.cache.num_available_blocks == 20

    for prompt, request in zip(prompts, requests, strict=True):
        alone = model.generate(torch.tensor([prompt]), max_length=request.final_length)
        assert request.tokens == alone[0].tolist()
    print("Each output equals that of the request alone")
