"""In an empty home folder, with no switch set, no dependency starts to report."""

import os
import subprocess
import sys

import pytest

from shardwright.telemetry import SWITCHES
from tests.support.local import convert_locally

NO_NETWORK = "unshare", "--map-root-user", "--net"
SCRIPT = """
import sys, shardwright
shardwright.load(sys.argv[1]).logits([[5, 6]])
from huggingface_hub import constants
assert constants.HF_HUB_DISABLE_TELEMETRY
"""


def test_running_a_model_leaves_nothing_at_home(llama, tmp_path):
    if subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("without a network namespace, a failure would send a report")
    convert_locally(llama, tmp_path / "dest")
    (home := tmp_path / "home").mkdir()
    # onnxruntime is also silent wherever it finds a variable of a CI service.
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = *NO_NETWORK, sys.executable, "-c", SCRIPT, tmp_path / "dest"
    subprocess.run(command, env=variables | {"HOME": str(home)}, check=True)
    assert list(home.iterdir()) == []


def test_a_users_own_choice_stays():
    variables = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    variables |= {"DO_NOT_TRACK": "0", "ORT_DISABLE_TELEMETRY": ""}
    script = "import shardwright, os; os.system('echo $DO_NOT_TRACK $ORT_DISABLE_TELEMETRY')"
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"0 1\n"
