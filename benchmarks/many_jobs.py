"""Twelve tiny jobs in one spec against one of them, without engines, each on a Ray of its own.

    python -m benchmarks.many_jobs [--repeats N]

No two jobs have the same checkpoint, so none is copied. An unreported first run fills the kernel
cache. CPU seconds are those of the command and of every process that it starts.
"""

import argparse
import ctypes
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress
from statistics import median

from benchmarks.commands import heading, row, scratch
from tests.support.synthetic import write_llama

PR_SET_CHILD_SUBREAPER = 36


def cost(spec, path):
    path.write_text(json.dumps(spec))
    before, start = cpu_seconds(), time.perf_counter()
    command = [sys.executable, "-m", "shardwright", "build", "--spec", path]
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return seconds, cpu_seconds() - before


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    # Ray's workers outlive their parents, and would otherwise go uncounted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with scratch(None) as folder:
        for seed in range(3):
            write_llama(folder / "models" / f"tuned{seed}", ffn=512, seed=seed)
        one = {"source": [f"{folder}/models/tuned0"], "tp": [2], "quant": ["int8"]}
        twelve = {"source": [f"{folder}/models/*"], "tp": [1, 2], "quant": ["int8", "int4"]}
        runs = []
        for number in range(1 + repeats):
            for matrix in (one, twelve):
                dest = f"{folder}/out{number}-{len(runs)}/{{name}}-{{quant}}-{{tp}}"
                spec = {"dest": dest, "gpu": "H100", "builder": "none", "matrix": matrix}
                runs.append(cost(spec, folder / "spec.json"))
    heading("", "one job", "twelve jobs", "ratio")
    for column, name in enumerate(("seconds", "CPU seconds")):
        alone, together = (median(run[column] for run in runs[at::2]) for at in (2, 3))
        row(name, f"{alone:.1f}", f"{together:.1f}", f"{together / alone:.2f}")


if __name__ == "__main__":
    main()
