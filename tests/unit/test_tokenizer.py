import sys

import pytest

from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.tokenizer import load_tokenizer
from tests.tiny_tokenizer import save_tiny_tokenizer


def test_a_folder_gives_its_tokenizer(tmp_path):
    saved = save_tiny_tokenizer(tmp_path)
    assert load_tokenizer(str(tmp_path)).decode(saved.encode("tent")) == "tent"


@pytest.mark.parametrize("config", [None, '{"model_type": "gpt2"}'])
def test_a_folder_without_one_is_refused(tmp_path, config):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UnreadableInput, match="tokenizer"):
        load_tokenizer(str(tmp_path))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InvalidArgument, match=r"kvstate\[transformers\]"):
        load_tokenizer("any")
