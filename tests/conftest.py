import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # read by torch on import, also in subprocesses


@pytest.fixture
def run_cli(capsys):
    """Run `kvstate ARGUMENTS...` in this process; returns (status, stdout, stderr)."""
    from kvstate.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return run
