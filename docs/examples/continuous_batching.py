"""Continuous batching with overlapped steps, chunks and preemption, in too small a pool.

Each step has a budget of tokens. Running requests are served first, oldest first, and new ones get
what is left. When the pool is full the youngest request is preempted: released, and admitted again
later with the tokens that it has so far. Whatever of it is still cached is then reused.

A step is scheduled while the one before it runs, so decoding requests get slots for tokens that
are not known yet. Requests with a common prefix compute it once, even if they arrive together.
"""

import random
from collections import deque
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvstate import CacheConfig, OutOfBlocks, RequestTooLarge, SequenceHandle
from kvstate.adapters.transformers import PagedModel

STEP_TOKENS = 64


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the output too
    final_length: int
    sequence: SequenceHandle | None = None


class Scheduler:
    def __init__(self, paged):
        self.paged, self.cache = paged, paged.cache
        self.waiting, self.running = deque(), []
        self.in_flight, self.sampled = [], None  # each request with its end, and their next tokens
        self.preemptions = self.chunks = self.overlaps = 0

    def submit(self, request):
        """A request that could not finish alone would be preempted for ever, so refuse it now."""
        (needed,) = self.cache.blocks_needed(request.final_length - 1)
        if needed > self.cache.config.num_blocks:
            raise RequestTooLarge(needed, self.cache.config.num_blocks)
        self.waiting.append(request)

    def step(self):
        batch = self.schedule()  # on a GPU, the last step is still running meanwhile
        self.finish_step()
        if batch:
            logits = self.paged.forward([request.sequence for request in batch])
            self.in_flight = [(request, request.sequence.num_tokens) for request in batch]
            self.sampled = logits.argmax(-1)

    def schedule(self):
        """Give blocks to the next step's tokens, and return the requests that have some."""
        batch, budget = [], STEP_TOKENS
        for request in list(self.running):
            while budget and request in self.running:
                try:
                    count = self.advance(request, budget)
                except OutOfBlocks:  # nothing has changed, so make room and try again
                    if self.in_flight:
                        self.finish_step()
                    else:
                        self.preempt(self.running.pop())
                else:
                    batch += [request] if count else []
                    budget -= count
                    break
        while budget and self.waiting:
            request, found = self.waiting[0], self.cache.lookup(self.waiting[0].tokens)
            if not self.cache.can_admit(found):  # the whole prompt, or it is preempted halfway
                break
            is_new = request.sequence is None  # a resumed one would inflate the hit rate
            request.sequence = self.cache.admit(found, chunk_tokens=budget, counted=is_new)
            self.cache.schedule(request.sequence)  # the next request can reuse these blocks now
            self.running.append(self.waiting.popleft())
            batch.append(request)
            budget -= request.sequence.num_tokens - request.sequence.num_reused_tokens
        return batch

    def advance(self, request, budget):
        """Take the slots of a running request's next tokens, and return how many."""
        sequence = request.sequence
        if chunk := request.tokens[sequence.num_tokens :][:budget]:
            self.cache.extend(sequence, chunk)
            self.cache.schedule(sequence)
            return len(chunk)
        if len(request.tokens) + 1 == request.final_length:
            return 0  # the step in flight gives its last token
        self.cache.grow([sequence])  # for the token that is still being sampled
        return 1

    def finish_step(self):
        """Wait for the step in flight, commit what it wrote, and name the tokens that it chose."""
        done, self.in_flight = self.in_flight, []
        for (request, end), token in zip(done, self.sampled.tolist() if done else [], strict=True):
            self.cache.commit(request.sequence, end)  # later slots are the next step's
            if end < len(request.tokens):
                self.chunks += 1  # more of its prompt follows, so it has no use for the token
                continue
            request.tokens.append(token)
            if request.sequence.num_unnamed_tokens:
                self.cache.resolve([request.sequence], [token])
                self.overlaps += 1
            if len(request.tokens) == request.final_length:
                self.running.remove(request)
                self.cache.release(request.sequence)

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
        scheduler = Scheduler(paged)
        for request in requests:
            scheduler.submit(request)
        scheduler.step()
        shared = requests[1].sequence.num_reused_tokens
        print(f"In the first step, the second request reused {shared} tokens of the first")
        assert shared == 16  # the system prompt's whole blocks
        while scheduler.waiting or scheduler.running:
            scheduler.step()
        load = sum(request.final_length for request in requests)
        print(f"{load} tokens went through a pool of {20 * 8}")
        print(f"{scheduler.chunks} partial prefills, {scheduler.preemptions} preemptions")
        print(f"{scheduler.overlaps} tokens had their slots before they were known")
        assert scheduler.overlaps
        assert scheduler.chunks
        assert scheduler.preemptions
        assert paged.cache.num_available_blocks == 20

    for prompt, request in zip(prompts, requests, strict=True):
        alone = model.generate(torch.tensor([prompt]), max_length=request.final_length)
        assert request.tokens == alone[0].tolist()
    print("Each output equals that of the request alone")
