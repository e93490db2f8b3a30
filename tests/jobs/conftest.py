import logging
from dataclasses import dataclass

import pytest

from shardwright.jobs import cli
from shardwright.jobs.progress import log
from tests.support.synthetic import write_llama


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch):
    """The command line in this process."""
    for setting in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, setting, getattr(log, setting))
    monkeypatch.setattr(logging.getLogger(), "handlers", list(logging.getLogger().handlers))

    def run(*arguments, status=0):
        found = cli.run([str(argument) for argument in arguments])
        outcome = Outcome(found, *capsys.readouterr())
        assert found == status, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_llama(folder)
    return folder
