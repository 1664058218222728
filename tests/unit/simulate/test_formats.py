import json
import random

import pytest

from kvstate.files import Source
from kvstate.simulate.trace import read_trace
from tests.tiny_tokenizer import save_tiny_tokenizer
from tests.unit.simulate.support import line, simulate, write_trace


@pytest.fixture
def play(run_cli, tmp_path):
    return lambda rows, *flags: simulate(run_cli, write_trace(tmp_path / "t", rows), *flags)


@pytest.fixture
def refusal(run_cli, tmp_path):
    def of(rows, *flags):
        status, out, err = run_cli("simulate", write_trace(tmp_path / "t", rows), *flags)
        assert (status, out) == (2, "")
        return err

    return of


def totals(result):
    return result["requests"], result["reused_tokens"], result["prompt_tokens"]


def turn(session, input_length, hash_ids, **when):
    row = {"input_length": input_length, "output_length": 50, "hash_ids": hash_ids}
    return {"session_id": session, **row, **when}


@pytest.mark.parametrize("mode", [(), ("--timed",)])
def test_aiperf_s_turns_follow_their_session_s_history(play, mode):
    rows = [line(512, [1]), turn("x", 1024, [1, 2], timestamp=0)]
    rows += [turn("x", 600, [3, 4], delay=900), turn("x", 10, None, delay=0)]
    result = play(rows, *mode)
    assert totals(result) == (4, 512 + 1024 + 1674, 512 + 1024 + 1674 + 1734)
    assert result["hit_rate"] == result["ceiling"]


def test_sessions_overlap_by_their_times(tmp_path):
    rows = [turn("x", 512, [1], timestamp=0), turn("x", 1, [2], delay=3000)]
    with Source(write_trace(tmp_path / "t", [*rows, turn("y", 7, [3], timestamp=2000)])) as source:
        assert [request.arrival for request in read_trace(source)] == [0, 2, 1 + 3]


@pytest.mark.parametrize("when", [{"timestamp": 5}, {"delay": 5}])
def test_a_session_of_whole_prompts_is_read_as_such(play, when):
    rows = [turn("x", 600, [1, 2], timestamp=0), turn("x", 1024, [1, 3], **when)]
    assert totals(play(rows)) == (2, 512, 1624)


def test_a_session_that_could_be_either_needs_its_flag(play, refusal):
    rows = [turn("x", 512, [1], timestamp=0), turn("x", 512, [2], timestamp=5)]
    assert "line 2" in refusal(rows)
    assert "--turns new" in refusal(rows)
    assert totals(play(rows, "--turns", "whole")) == (2, 0, 1024)
    assert totals(play(rows, "--turns", "new")) == (2, 512, 512 + 1074)


def test_bailian_has_seconds_and_ids_of_16_tokens(play):
    rows = [line(40, [0, 1, 2], 0.0, 50), line(50, [0, 1, 3, 4], 20.5, 50)]
    rows = [{"chat_id": n, "parent_chat_id": n or None, **row} for n, row in enumerate(rows)]
    result = play(rows, "--timed")
    assert (*totals(result), result["peak_running"]) == (2, 32, 90, 1)
    assert result["duration"] == pytest.approx(21.5, abs=0.01)
    assert play(rows, "--timed", "--time-unit", "ms")["peak_running"] == 2


def agent(*requests, **fields):
    return {"block_size": 32, "hash_id_scope": "local", "requests": list(requests), **fields}


def call(t, length, hash_ids, model="m"):
    return {"t": t, "in": length, "out": 3, "hash_ids": hash_ids, "model": model}


def test_an_agent_s_ids_are_its_own(run_cli, play, tmp_path):
    first = agent(call(0, 70, [1, 2]), call(4, 100, [1, 2, 3]))
    (folder := tmp_path / "agents").mkdir()
    (folder / "README.md").write_text("notes")
    for name in ("a.json", "b.json"):
        (folder / name).write_text(json.dumps(first, indent=1))
    assert totals(simulate(run_cli, folder)) == totals(play([first, first])) == (4, 128, 340)
    assert play([first | {"hash_id_scope": "global"}] * 2)["reused_tokens"] == 2 * 64 + 96
    assert "would overwrite" in run_cli("simulate", folder, "--log", folder / "b.json")[2]


def test_subagents_count_and_other_models_share_nothing(play):
    inner = [call(0, 40, [1]), call(1, 40, [1], "small"), call(2, 200, [1])]
    result = play([agent(call(0, 40, [1]), {"t": 9, "requests": inner})], "--timed")
    assert totals(result) == (4, 64, 320)
    assert result["duration"] == pytest.approx(11.06, abs=0.01)


def test_conversations_without_start_times_compete_for_the_pool(play):
    rows = [agent(call(0, 64, [1, 2]), call(1, 65, [1, 2]))] * 5
    assert play(rows, "--pool-tokens", 128)["reused_tokens"] == 0
    assert play(rows, "--pool-tokens", 128, "--conversations", 1)["reused_tokens"] == 5 * 64


@pytest.mark.parametrize("key", ["token_ids", "prompt_token_ids", "input_ids"])
def test_the_ceiling_of_real_tokens_is_what_a_large_pool_gets(play, key):
    rng = random.Random(2)
    rows = [{key: rng.choices([0, 1], k=rng.randint(1, 12))} for _ in range(60)]
    result = play(rows, "--tokens-per-block", 1)
    assert 0.3 < result["hit_rate"] == result["ceiling"]


@pytest.mark.parametrize(
    ("times", "flags"),
    [
        ((1.7e9, 1.7e9 + 5), ()),
        ((1.7e12, "1700000005000"), ()),
        ((17 * 10**17, 17 * 10**17 + 5 * 10**9), ()),
        (("2026-01-01T00:00:00Z", "2026-01-01 01:00:05+01:00"), ()),
        ((0, 5), ("--time-unit", "s")),
    ],
)
def test_times_as_people_log_them(play, times, flags):
    result = play([{"timestamp": time, "token_ids": [1]} for time in times], "--timed", *flags)
    assert result["duration"] == pytest.approx(5.02, abs=0.001)


def test_doubtful_times_name_their_flag(run_cli, refusal, tmp_path):
    assert "--time-unit" in refusal([{"timestamp": 5, "token_ids": [1]}], "--timed")
    trace = write_trace(tmp_path / "t", [line(5, [1], timestamp=1.7e9)])
    assert "--time-unit" in run_cli("simulate", trace, "--timed")[2]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A token for each byte; a message is the first letter of its role, and then its text."""
    folder = tmp_path_factory.mktemp("tokenizer")
    saved = save_tiny_tokenizer(folder)
    saved.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}"
        "{{ 'a' if add_generation_prompt }}"
    )
    saved.save_pretrained(folder)
    return "--tokenizer", folder


CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hello", "Hi", "More?", "No"])
]
SHARED = [{"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in CHAT]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": "x", "conversations": SHARED}, {"id": "empty", "conversations": []}],
        [{"messages": CHAT}],
        [{"messages": PARTS}, {"messages": CHAT[:3]}],
        [{"messages": CHAT[:2], "created": 1.7e9}, {"messages": CHAT, "created": 1.8e9}],
        [{"body": {"messages": CHAT[:1]}}, {"body": {"messages": CHAT[:3]}}],
        [{"prompt": "uHelloa"}, {"prompt": "uHelloaHiuMore?a"}],
    ],
    ids=["ShareGPT", "conversation", "requests", "with replies", "batch", "completions"],
)
def test_text_in_its_usual_forms(play, refusal, tokenizer, rows):
    assert totals(play(rows, *tokenizer)) == (2, 7, 7 + 16)
    assert "needs --tokenizer" in refusal(rows)


@pytest.mark.parametrize("when", [1.7e9, "2026-03-04T10:00:00Z", "last Tuesday"])
def test_the_turns_of_dated_conversations_compete_for_the_pool(play, tokenizer, when):
    rows = [
        {"timestamp": when, "conversation": [{"role": "user", "content": letter * 30}, *CHAT[1:]]}
        for letter in "wxyz"
    ]
    small, large = play(rows, *tokenizer, "--pool-tokens", "48,4800")["runs"]
    assert small["reused_tokens"] < 32 < 4 * 32 <= large["reused_tokens"]


@pytest.mark.parametrize("key", ["cache_salt", "model"])
@pytest.mark.parametrize("prompt", [{"messages": CHAT[:1]}, {"token_ids": [5] * 7}])
def test_salts_and_models_keep_prompts_apart(play, tokenizer, key, prompt):
    assert play([prompt | {key: name} for name in "aba"], *tokenizer)["reused_tokens"] == 6


def test_images_keep_prompts_apart(play, tokenizer):
    images = [{"messages": [{"role": "user", "content": [{"image_url": url}]}]} for url in "ab"]
    assert play(images, *tokenizer)["reused_tokens"] < 5


def test_a_message_that_cannot_be_rendered_is_named(refusal, tokenizer):
    rows = [{"messages": CHAT}, {"messages": [{"content": "who?"}]}]
    assert "line 2: the tokenizer cannot take these messages" in refusal(rows, *tokenizer)


def test_a_tokenizer_without_a_template_gets_a_plain_one(run_cli, tmp_path):
    save_tiny_tokenizer(tmp_path)
    trace = write_trace(tmp_path / "t", [{"conversations": SHARED}])
    status, out, err = run_cli("simulate", trace, "--tokenizer", tmp_path, "--json")
    assert json.loads(out)["reused_tokens"] == len("user:\nHello\nassistant:\n")
    assert (status, "no chat template" in err) == (0, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("When,ContextTokens,GeneratedTokens\n2025-05-05,9,9\n", "which prompts share a prefix"),
        ("When;ContextTokens\r\n1;9\r\n", "which prompts share a prefix"),
        ('{"timestamp": 0, "input_length": 9}', "which prompts share a prefix"),
        ('input_length,hash_ids\n9,"[1]"\n', "exported as JSON lines"),
        ('{"token_ids": [1]}\n{"token_ids": [-1]}', "line 2: Expected `int` >= 0"),
        ("{'token_ids': [1]}", "what Python's print writes"),
        ("Row(token_ids=[1])", "what Python's print writes"),
        ('{"token_ids": []}', "expected a prompt's token ids"),
        ('{"requests": [{"t": 0, "in": 9, "hash_ids": [1]}]}', "give --tokens-per-id"),
    ],
)
def test_a_file_that_cannot_answer_says_why(run_cli, tmp_path, text, cause):
    (tmp_path / "t").write_text(text, encoding="utf-16")
    status, _, err = run_cli("simulate", tmp_path / "t")
    assert (status, cause in err) == (2, True), err
