"""vLLM's real engine on a tiny model, in a process of its own."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace

import torch
import transformers
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest

from tests.vllm.models import IMAGE, make_picture, plain_eagle_states, plain_logprobs
from tests.vllm.server import SCHEDULER

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "EagleLlamaForCausalLM": "llama_eagle",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma3ForConditionalGeneration": "gemma3_mm",
}
STOCK = None  # in place of the plug-in's options: vLLM's own manager
TOLERANCE = 1e-3
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 384,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
}


@dataclass
class Result:
    errors: dict = field(default_factory=dict)  # by request: the worst distance from a plain pass
    draft_errors: dict = field(default_factory=dict)
    hits: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)

    @property
    def wrong(self):
        errors = [*self.errors.items(), *self.draft_errors.items()]
        return [(name, error) for name, error in errors if not error <= TOLERANCE]


class Engine:
    """Judges each request as it finishes. `kvstate` holds the plug-in's options."""

    def __init__(self, model, kvstate, **options):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `step` is one step
        if kvstate is not STOCK:
            options.update(scheduler_cls=SCHEDULER, additional_config={"kvstate": kvstate})
        self.model, self.options = model, options
        self.llm = LLM(str(model), disable_log_stats=False, **{**SMALL, **options})
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.result, self.finished, self._asked, self._draft_states = Result(), {}, {}, {}
        if options.get("speculative_config", {}).get("method") == "eagle":
            self._watch_drafter()

    def add(self, name, prompt, count, *, priority=0, salt=None, lora=None, picture=0, **sampling):
        """Ask for `count` tokens. Each `IMAGE` in the prompt stands for the numbered picture."""
        inputs = {"prompt_token_ids": prompt, "cache_salt": salt}
        if pictures := [make_picture(picture)] * prompt.count(IMAGE):
            inputs["multi_modal_data"] = {"image": pictures}
        self._asked[name] = prompt, lora, pictures
        self.llm.llm_engine.add_request(
            name,
            self.llm.renderer.render_cmpl([inputs])[0],
            SamplingParams(
                temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, **sampling
            ),
            lora_request=lora and LoRARequest(lora, int(lora[-1]), str(self.model.parent / lora)),
            priority=priority,
        )

    def abort(self, name):
        self.llm.llm_engine.abort_request([name])

    def run(self, steps=None):
        """Take so many steps, or all that are left."""
        for _ in range(5000 if steps is None else steps):
            if not self.llm.llm_engine.has_unfinished_requests():
                return
            for output in self.llm.llm_engine.step():
                if output.finished:
                    self._judge(output)
        assert steps is not None, "the requests never finish"

    def close(self):
        metrics = self.llm.get_metrics()
        self.result.metrics = {each.name: each.value for each in metrics if hasattr(each, "value")}
        self.core.shutdown()
        return self.result

    def _judge(self, output):
        name, answer = output.request_id, output.outputs[0]
        prompt, lora, pictures = self._asked[name]
        self.finished[name] = [*prompt, *answer.token_ids]
        tokens = [*output.prompt_token_ids, *answer.token_ids]
        reported = [*(output.prompt_logprobs or [])[1:], *answer.logprobs]
        given = [each[token].logprob for token, each in zip(tokens[-len(reported) :], reported)]
        plain = plain_logprobs(self.model, tokens, lora, pictures)[-len(given) :]
        self.result.errors[name] = (torch.tensor(given) - plain).abs().max().item()
        self.result.hits[name] = output.num_cached_tokens
        if states := self._draft_states.pop(name, None):
            plain = plain_eagle_states(self.model.parent, tokens)
            gaps = [(state - plain[at]).abs().max() for at, state in states if at < len(plain)]
            self.result.draft_errors[name] = max(gaps).item()

    def _watch_drafter(self):
        """Stale KV in a draft model changes no answer, so look at what the drafter computes."""
        runner = self.core.model_executor.driver_worker.worker.model_runner
        prepare, sample = runner.drafter.set_inputs_first_pass, runner.drafter._sample_draft_tokens
        positions = []

        def noting_positions(**inputs):
            # After a chunk, vLLM 0.33's runner gives the drafter the prompt's last token in place
            # of the next one, whatever the manager. Put that right, or every later state is off.
            for row, name in enumerate(runner.input_batch.req_ids):
                if runner.discard_request_mask.np[row]:
                    end = inputs["cad"].seq_lens[row].item()
                    inputs["next_token_ids"][row] = runner.requests[name].get_token_id(end)
            prepared = prepare(**inputs)
            positions[:] = inputs["target_positions"][prepared[1]].tolist()
            return prepared

        def noting_states(states, *rest):
            for name, position, state in zip(runner.input_batch.req_ids, positions, states.clone()):
                self._draft_states.setdefault(name.rsplit("-", 1)[0], []).append((position, state))
            positions.clear()  # later passes read drafts, which the plain pass does not have
            return sample(states, *rest)

        runner.drafter.set_inputs_first_pass = noting_positions
        runner.drafter._sample_draft_tokens = noting_states


def run_engines(script, model, *managers, **options):
    """The `Result` of `script(engine)` on each manager. vLLM keeps globals, so each gets a fork."""
    _import_once()
    with ProcessPoolExecutor(len(managers), multiprocessing.get_context("fork")) as forks:
        return list(forks.map(partial(_run, script, model, options), managers))


@cache
def _import_once():
    """Before forking. vLLM would also start a process to inspect each model that it imports."""
    sys.modules["transformers.models.gemma3.image_processing_gemma3"] = SimpleNamespace(
        Gemma3ImageProcessor=transformers.Gemma3ImageProcessorPil  # the other needs torchvision
    )
    import_module("vllm.v1.engine.core")
    import_module("vllm.v1.worker.gpu_worker")
    for name, file in ARCHITECTURES.items():
        module = import_module(f"vllm.model_executor.models.{file}")
        ModelRegistry.register_model(name, getattr(module, name))


def _run(script, model, options, kvstate):
    engine = Engine(model, kvstate, **options)
    script(engine)
    return engine.close()


class GuessingDrafter:
    """Drafts without a model: what followed the last token before, or else the last tokens."""

    def __init__(self, vllm_config):
        self.count = vllm_config.speculative_config.num_speculative_tokens

    def load_model(self, *_):
        pass

    def propose(self, sampled, lengths, tokens, **_):
        return [
            self._guess(tokens[row, : lengths[row]].tolist()) if new else []
            for row, new in enumerate(sampled)
        ]

    def _guess(self, seen):
        after = [at + 1 for at, token in enumerate(seen[:-1]) if token == seen[-1]]
        return seen[after[-1] if after else -self.count :][: self.count]
