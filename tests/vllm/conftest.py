"""These tests need vLLM's environment. Elsewhere they are left out."""

from importlib.util import find_spec

if find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
