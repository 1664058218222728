"""Tiny models with random weights, and the plain forward passes that judge vLLM's answers."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 48
SPECIAL = ["<unk>", "<bos>", "<eos>", "<image>", "</image>", "<patch>"]
SPECIAL += ["\n" * count for count in (1, 2, 3, 4)]  # Gemma 3 puts line breaks around an image
IMAGE, IMAGE_END, PATCH = 3, 4, 5
WORDS = range(len(SPECIAL), VOCABULARY)
WINDOW = 24
WIDTH = 64
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough that one wrong KV row shows in the answer
}
ADAPTED = "model.layers.0.self_attn.v_proj"


def save_all(folder):
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **SHAPE))
    text = transformers.Gemma3TextConfig(
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=WINDOW,
        query_pre_attn_scalar=32,
        tie_word_embeddings=False,  # tied, it only ever repeats its last token
        **SHAPE,
    )
    for name, model in [
        ("llama", llama),
        ("gemma", transformers.Gemma3ForCausalLM(text)),
        ("gemma-vision", make_gemma_vision(text)),
    ]:
        model.lm_head.weight.data[: len(SPECIAL)] = 0  # so that it says only words
        model.save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)
    finish_gemma_vision(folder / "gemma-vision")
    save_eagle(llama, folder / "eagle")
    for name in ("lora-1", "lora-2"):
        save_lora(folder / name)
    return folder


def make_gemma_vision(text):
    vision = transformers.SiglipVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
        vision_use_head=False,
    )
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision,
        mm_tokens_per_image=16,
        boi_token_index=IMAGE,
        eoi_token_index=IMAGE_END,
        image_token_index=PATCH,
        tie_word_embeddings=False,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.15)
    return model


def finish_gemma_vision(folder):
    """Add the processor, and give the weights the names that vLLM knows from published files."""
    make_processor().save_pretrained(folder)
    weights = load_file(folder / "model.safetensors").items()
    renamed = {name.replace("_tower.", "_tower.vision_model."): w.clone() for name, w in weights}
    save_file(renamed, folder / "model.safetensors")


def make_tokenizer():
    """Token 17 is the word `w17`, and a chat is its messages one after another."""
    names = [*SPECIAL, *(f"w{token}" for token in WORDS)]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(names, range(VOCABULARY))), "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
        extra_special_tokens=dict(zip(["boi_token", "eoi_token", "image_token"], SPECIAL[IMAGE:])),
    )


def make_processor():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    return transformers.Gemma3Processor(images, make_tokenizer(), image_seq_length=16)


def make_picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype="u1"))


def save_eagle(target, folder):
    """The target's first layer over the next token, mostly, so that some drafts are right."""
    transformers.LlamaConfig(
        num_hidden_layers=1, architectures=["LlamaForCausalLM"], **SHAPE
    ).save_pretrained(folder)
    layer = target.model.layers[0].state_dict(prefix="layers.0.")
    del layer["layers.0.input_layernorm.weight"]
    mixer = torch.cat([torch.eye(WIDTH) / 0.15, 0.1 * torch.eye(WIDTH)], 1)
    save_file({"fc.weight": mixer, **layer}, folder / "model.safetensors")


def save_lora(folder):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {"A": torch.randn(8, WIDTH) / 5, "B": torch.randn(WIDTH, 8) / 5}
    save_file(
        {f"base_model.model.{ADAPTED}.lora_{name}.weight": each for name, each in factors.items()},
        folder / "adapter_model.safetensors",
    )


@cache
def load(folder, lora=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    if lora:
        first, second = sorted(
            load_file(folder.parent / lora / "adapter_model.safetensors").items()
        )
        model.get_submodule(ADAPTED).weight += second[1] @ first[1]
    return model


def plain_logprobs(folder, tokens, lora=None, pictures=()):
    """The log-probability of each token but the first, with no cache."""
    ids, media = torch.tensor(tokens), {}
    if pictures:
        pixels = make_processor().image_processor(pictures, return_tensors="pt").pixel_values
        media = {"pixel_values": pixels, "token_type_ids": (ids[None] == PATCH).long()}
    logits = load(folder, lora)(ids[None], use_cache=False, **media).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def plain_eagle_states(folder, tokens):
    """What the draft model computes at each position but the last, with no cache."""
    target, ids = load(folder / "llama").model, torch.tensor([tokens])
    weights = load_file(folder / "eagle" / "model.safetensors")
    draft = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **SHAPE))
    draft.requires_grad_(False).load_state_dict(weights, strict=False)
    draft.norm = draft.layers[0].input_layernorm = torch.nn.Identity()
    both = torch.cat([target.embed_tokens(ids[:, 1:]), target(ids[:, :-1]).last_hidden_state], -1)
    return draft(inputs_embeds=both @ weights["fc.weight"].T).last_hidden_state[0]
