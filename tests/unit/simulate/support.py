import json
import os
from pathlib import Path

import pytest


def line(input_length, hash_ids, timestamp=0, output_length=1):
    return {
        "timestamp": timestamp,
        "input_length": input_length,
        "output_length": output_length,
        "hash_ids": hash_ids,
    }


def write_trace(path, lines):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in lines))
    return path


def simulate(run_cli, *arguments):
    status, out, err = run_cli("simulate", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def mooncake_trace(name):
    if "KVSTATE_TRACES" not in os.environ:
        pytest.skip("set KVSTATE_TRACES to a folder with Mooncake's FAST'25 traces")
    return Path(os.environ["KVSTATE_TRACES"], f"{name}_trace.jsonl")
