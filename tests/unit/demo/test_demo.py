import json
import subprocess
import sys
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvstate.adapters.transformers import PagedModel
from kvstate.demo import comparison
from kvstate.demo.catalogue import SEARCHES
from tests.unit.adapters.models import build


@pytest.fixture
def one_search(monkeypatch):
    monkeypatch.setattr(comparison, "SEARCHES", SEARCHES[:1])


@pytest.fixture
def saved(tmp_path):
    """A folder with a small windowed model and a tokenizer of a few words."""
    words = ["?", "a", "b", "the", "tent", "stove", "lamp", ".", ",", "and", "is"]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path)
    build("mistral", eos_token_id=[3, 4]).save_pretrained(tmp_path)
    return tmp_path


def test_the_tiny_model_reuses_the_catalogue_and_its_log_verifies(run_cli, tmp_path):
    log = tmp_path / "demo.kvlog"
    status, out, _ = run_cli("demo", "--model", "tiny", "--json", "--log", log)
    result = json.loads(out)
    assert (status, result["identical"], result["log_rebuilds_tree"]) == (0, True, True)
    assert result["speedup"] > 0
    for answer, search in zip(result["answers"], SEARCHES, strict=True):
        assert answer["prompt_tokens"] - answer["reused_tokens"] <= len(search.query)
    assert result["reused_tokens"] == sum(answer["reused_tokens"] for answer in result["answers"])
    assert len({answer["text"] for answer in result["answers"]}) == len(SEARCHES)
    status, out, _ = run_cli("verify", log, "--json")
    assert status == 0
    assert json.loads(out)["events"] > result["events"]


def test_beams_from_a_folder_twice_and_nothing_is_left_behind(run_cli, saved, monkeypatch):
    monkeypatch.chdir(saved)
    before = set(saved.iterdir())
    for _ in range(2):
        status, out, _ = run_cli("demo", "--model", saved, "--beams", 4)
        assert status == 0
        assert "The 4 beams are identical" in out
    assert set(saved.iterdir()) == before


def test_a_different_output_is_a_fault(run_cli, saved, monkeypatch, one_search):
    generate = PagedModel.generate

    def last_beam_wrong(*arguments, **options):
        *others, last = generate(*arguments, **options)
        return [*others, replace(last, tokens=[*last.tokens, 1])]

    monkeypatch.setattr(PagedModel, "generate", last_beam_wrong)
    status, out, _ = run_cli("demo", "--model", saved, "--beams", 2)
    assert status == 1
    assert "NOT identical" in out


def test_a_log_that_rebuilds_another_tree_is_a_fault(run_cli, saved, monkeypatch, one_search):
    replay = comparison.replay
    monkeypatch.setattr(comparison, "replay", lambda log, until: replay(log, until=until - 1))
    status, out, _ = run_cli("demo", "--model", saved)
    assert status == 1
    assert "do NOT rebuild" in out


def test_a_log_that_cannot_be_made_is_refused_before_loading(run_cli, tmp_path):
    log = tmp_path / "old.kvlog"
    log.write_text("precious")
    for path, message in ((log, "exists already"), (tmp_path / "no" / "new", "no folder")):
        status, out, err = run_cli("demo", "--model", "tiny", "--log", path)
        assert (status, out) == (2, "")
        assert message in err
        assert "Loading" not in err
    assert log.read_text() == "precious"


@pytest.mark.parametrize("fault", ["no such folder", "no tokenizer", "cut weights"])
def test_a_model_that_cannot_be_loaded_is_named(run_cli, saved, fault):
    model = saved / "not" / "here" if fault == "no such folder" else saved
    if fault == "no tokenizer":
        for path in saved.glob("tokenizer*"):
            path.unlink()
    if fault == "cut weights":
        (saved / "model.safetensors").write_bytes(b"cut")
    status, out, err = run_cli("demo", "--model", model, "--log", saved / "demo.kvlog")
    assert (status, out) == (2, "")
    assert repr(str(model)) in err
    assert not (saved / "demo.kvlog").exists()


@pytest.mark.parametrize("beams", [0, 65, "many"])
def test_a_bad_beam_width_is_bad_usage(run_cli, beams):
    assert run_cli("demo", "--model", "tiny", "--beams", beams)[0] == 2


def test_without_transformers_the_message_names_the_extra():
    program = (
        "import sys; sys.modules['transformers'] = None;"
        "from kvstate.cli.main import main; main(['demo', '--model', 'tiny'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "pip install 'kvstate[transformers]'" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [(), ("--beams", 4), ("--model", "openai-community/gpt2")], ids=str
)
def test_downloaded_models_give_identical_output(run_cli, arguments):
    status, out, _ = run_cli("demo", "--json", *arguments)
    result = json.loads(out)
    assert (status, result["identical"]) == (0, True)
    assert result["reused_tokens"] > 0.9 * result["prompt_tokens"]
