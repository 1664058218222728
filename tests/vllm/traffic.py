"""Seeded random requests. A seed gives the same ones whichever manager serves them."""

import random

from tests.vllm.models import IMAGE, WORDS

LONGEST_PROMPT = 250


def send_traffic(engine, seed, waves=4):
    """Bursts of chats over shared documents. A later wave continues what an earlier one said."""
    rng = random.Random(seed)
    by_priority = engine.options.get("scheduling_policy") == "priority"
    loras = [None, "lora-1", "lora-2"] if engine.options.get("enable_lora") else [None]

    def words(fewest, most):
        return rng.choices(WORDS, k=rng.randint(fewest, most))

    documents = [words(32, 32), words(35, 60), words(100, 150)]
    if has_images := engine.model.name == "gemma-vision":
        for document in documents[1:]:
            document.insert(rng.randrange(len(document)), IMAGE)
    history = []
    for wave in range(waves):
        sent = {}
        for index in range(10):
            scope = {"salt": rng.choice([None] * 5 + ["tenant"]), "lora": rng.choice(loras)}
            scope["picture"] = rng.choice([0, 0, 1]) * has_images
            prompt = rng.choice(documents)
            kind = rng.choice(["question", "question", "same", "edit", "turn", "turn", "new"])
            if kind == "turn" and history:
                prompt, scope = rng.choice(history)
            elif kind == "edit":
                prompt = prompt[: rng.randrange(1, len(prompt))]
            elif kind == "new":
                prompt = []
            prompt = (prompt + ([] if kind == "same" else words(1, 30)))[:LONGEST_PROMPT]
            name = f"{wave}.{index}"
            sent[name] = scope
            scores_prompt = (wave + index) % 9 == 8 and len(loras) == 1  # vLLM's CPU LoRA cannot
            engine.add(
                name,
                prompt,
                rng.choice([1, 5, 20, 40]),
                priority=rng.randrange(4) * by_priority,
                prompt_logprobs=0 if scores_prompt else None,
                **scope,
            )
            engine.run(rng.choice([0, 0, 1, 3]))
            if index == 6:
                engine.abort(aborted := rng.choice(list(sent)))
                del sent[aborted]
        if wave == 1:
            engine.add("interrupted", documents[2], 30)
            engine.run(4)
            assert not engine.llm.reset_prefix_cache()
            assert engine.llm.reset_prefix_cache(reset_running_requests=True)
        engine.run()
        history = history[-3:] + [(engine.finished[name], scope) for name, scope in sent.items()]
