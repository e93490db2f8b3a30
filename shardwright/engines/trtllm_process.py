"""Runs TensorRT-LLM in a Python environment of its own, since its pins conflict with ours."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import deque
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from shardwright.errors import JobError
from shardwright.redaction import redacted

SETTING = "SHARDWRIGHT_TRTLLM_PYTHON"
SCRIPT = Path(__file__).with_name("scripts") / "trtllm_build_rank.py"
ASK_VERSION = "from importlib.metadata import version; print(version('tensorrt_llm'))"
ASK_SECONDS = 60
LINES_KEPT, LINES_IN_ERROR, LINE_LENGTH = 1000, 15, 2000


def find_python() -> list[str] | None:
    """The setting, or else the interpreter of the `trtllm-build` on the PATH."""
    if named := os.environ.get(SETTING):
        found = shutil.which(named)
        words = [os.path.abspath(found)] if found else []
    elif command := shutil.which("trtllm-build"):
        path = Path(command).resolve()
        with path.open("rb") as file:
            shebang = re.match(r"#!(.*python.*)", os.fsdecode(file.readline(LINE_LENGTH)))
        # Where a path is long or has spaces, installers write a shell script instead.
        words = shebang[1].split() if shebang else [str(path.with_name("python"))]
    else:
        words = []
    # With -E it ignores PYTHONPATH, by which Ray would give it our packages.
    return [*words, "-E", "-u"] if words else None


def ask_version() -> str | None:
    """From the package's metadata, because importing it takes long and needs a GPU."""
    if (python := find_python()) is None:
        return None
    try:
        answer = subprocess.check_output(
            [*python, "-c", ASK_VERSION],
            stdin=DEVNULL,
            stderr=DEVNULL,
            cwd="/",
            timeout=ASK_SECONDS,
            text=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.strip().rpartition("\n")[2] or None


def run_build(rank: int, arguments: list[str], folder: Path) -> tuple[str, ...]:
    """Runs in `folder`, and returns the end of the log. All of it goes to this process's stderr."""
    python, node = find_python(), socket.gethostname()
    if python is None:
        raise JobError(f"TensorRT-LLM is no longer installed on {node}")
    command, lines = [*python, str(SCRIPT), str(rank), *arguments], deque[str](maxlen=LINES_KEPT)
    # The script dies when its stdin closes: at the end of this block, or of this process.
    with subprocess.Popen(
        command, cwd=folder, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, errors="replace"
    ) as child:
        for line in filter(None, map(str.rstrip, child.stdout or ())):
            lines.append(redacted(line)[:LINE_LENGTH])
            print(lines[-1], file=sys.stderr)
        status = child.wait()
    if status == 0:
        return tuple(lines)
    ending = f"exited with {status}" if status > 0 else f"died ({signal.strsignal(-status)})"
    if status == -signal.SIGKILL:
        ending += ", as when memory runs out: use larger nodes or fewer --workers"
    tail = "".join(f"\n  {line}" for line in list(lines)[-LINES_IN_ERROR:])
    raise JobError(f"trtllm-build of rank {rank} on {node} {ending}. Its log ends:{tail}")
