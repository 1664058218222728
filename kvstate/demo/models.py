"""The demo's model, and how its prompts are spelled."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from kvstate.errors import UnreadableInput

TINY = "tiny"


@dataclass(frozen=True, slots=True)
class TextModel:
    """A model and its tokenizer. Without one, tokens are bytes."""

    model: Any
    tokenizer: Any = None

    def prompt(self, briefing: str, query: str) -> list[int]:
        text = f"{briefing}\n\nSearch: {query}"
        if self.tokenizer is None:
            return list(text.encode())
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer.encode(f"{text}\nAnswer:"))
        chat = [{"role": "user", "content": text}]
        return list(
            self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        )

    def text(self, tokens: list[int]) -> str:
        if self.tokenizer is None:
            return bytes(tokens).hex(" ")
        return " ".join(self.tokenizer.decode(tokens, skip_special_tokens=True).split())


def load(name: str) -> TextModel:
    """In float32, since in half precision the order of a sum can change which token wins."""
    if name == TINY:
        return TextModel(_tiny_model())
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UnreadableInput(
            f"cannot load the model {name!r}: {cause:.300}. Give a causal language model's name on "
            f"the Hugging Face Hub or its folder; --model {TINY} needs no network."
        ) from None
    if not tokenizer.encode("tent", add_special_tokens=False):
        raise UnreadableInput(f"the model {name!r} has no tokenizer files; save its tokenizer too")
    return TextModel(model, tokenizer)


def _tiny_model() -> Any:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,  # large enough for the output to depend on the whole prompt
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()  # type: ignore[no-untyped-call]
