"""`make vllm-demo`: SmolLM2 behind `vllm serve` on kvstate, a few chats, and why one missed."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.vllm.server import Server, ServerFailed, cached_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = (
    "You answer questions for the visitors of a geography museum. The time is {time}. "
    "Be friendly, keep to the facts, and answer in one short sentence that a child can follow."
)


def chat(server, note, messages):
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=24, temperature=0)
    answer = reply["choices"][0]["message"]
    print(f"\n{note}\n  > {messages[-1]['content']}\n  {answer['content']!r}")
    print(
        f"  {cached_tokens(reply)} of {reply['usage']['prompt_tokens']} prompt tokens were cached"
    )
    return reply["id"], [*messages, {"role": "assistant", "content": answer["content"]}]


def opening(question, time="09:00"):
    return [{"role": "system", "content": RULES.format(time=time)}, asked(question)]


def asked(question):
    return {"role": "user", "content": question}


def main():
    folder = Path(tempfile.mkdtemp(prefix="kvstate-vllm-"))
    log = folder / "run.kvlog"
    server = Server(
        MODEL,
        folder / "server.txt",
        {"policy": "adaptive", "log": str(log)},
        shutdown_timeout=30,  # or vLLM kills its engine before the log is closed
        max_model_len=512,
        kv_cache_memory_bytes=128 << 20,
    )
    print(f"$ {shlex.join(server.command)}")
    print(f"Starting takes about a minute. vLLM's output is in {server.output}", flush=True)
    with server:
        france = "What is the capital of France?"
        _, history = chat(server, "The first visitor:", opening(france))
        chat(server, "A second turn reuses the first:", [*history, asked("And of Italy?")])
        chat(server, "Another shares the system prompt:", opening("What is the capital of Japan?"))
        missed, _ = chat(server, "The first question, a minute later:", opening(france, "09:01"))

    print(f"\n$ kvstate why {log} {missed}", flush=True)
    return subprocess.call([sys.executable, "-m", "kvstate", "why", log, missed])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ServerFailed as failure:
        sys.exit(f"{failure}\nvLLM did not start; its output is above.")
