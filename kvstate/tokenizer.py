"""The tokenizer that `--tokenizer` names."""

from typing import Any

from kvstate.errors import InvalidArgument, UnreadableInput


def load_tokenizer(name: str) -> Any:
    """A transformers tokenizer, by its name on the Hugging Face Hub or from its folder."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InvalidArgument(
            "a tokenizer needs transformers: pip install 'kvstate[transformers]'"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UnreadableInput(f"cannot load the tokenizer {name!r}: {cause:.300}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up from a model's config alone
        raise UnreadableInput(f"{name!r} has no tokenizer files; save its tokenizer too")
    return tokenizer
