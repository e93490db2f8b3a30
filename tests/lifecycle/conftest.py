import json

import pytest

from tests.faults.conftest import dest, disk, s3  # noqa: F401
from tests.faults.sources import save_source
from tests.jobs.conftest import run as run_cli  # noqa: F401


@pytest.fixture(scope="package")
def nights(tmp_path_factory):
    """Four versions of one model."""
    folder = tmp_path_factory.mktemp("nights")
    return [save_source(folder / str(seed), seed=seed) for seed in range(4)]


@pytest.fixture
def run(run_cli, capsys):  # noqa: F811
    """Runs a command in this process. Gives its stdout, parsed if JSON, or a failure's stderr."""

    def command(*arguments, status=0):
        capsys.readouterr()
        outcome = run_cli(*arguments, status=status)
        out, command.stderr = outcome.out, outcome.err
        if status:
            assert "Traceback" not in command.stderr
            return command.stderr
        return json.loads(out) if "--json" in arguments else out

    return command
