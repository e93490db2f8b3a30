"""Time to plan published models, from sparse files with their true headers.

    python -m benchmarks.plan_speed

Planning is reading the source, planning its files and scheduling. The baseline only indexes the
headers, which any converter must do. Times are CPU seconds, so that other work counts for little.
"""

import tempfile
import time
from pathlib import Path

from shardwright.gpus import parse_gpu
from shardwright.options import Options
from shardwright.planning import describe_source, plan_ranks
from shardwright.sources import open_source
from shardwright.storage import locate
from shardwright.transfer.schedule import schedule
from tests.families.published import PUBLISHED

S3_MIN_PART_BYTES = 5 << 20
CASES = [
    ("Grok-1", {"tp": 8}),
    ("Grok-1", {"tp": 8, "moe_ep": 8}),
    ("DBRX", {"tp": 8, "quant": "int8"}),
    ("Phi-3-medium", {"tp": 2, "quant": "int8"}),
    ("StarCoder", {"tp": 4, "quant": "int8"}),
    ("mBART-50", {"tp": 2}),
    ("Qwen3-30B-A3B", {"tp": 4, "quant": "int8"}),
]


def plan(location, options):
    checkpoint_plan = plan_ranks(describe_source(location, options), options, parse_gpu("H100"))
    return schedule(checkpoint_plan.output.tensor_files, S3_MIN_PART_BYTES)


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def main():
    print("| model | options | source GB | units | plan s | index s | ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, settings in CASES:
        with tempfile.TemporaryDirectory() as folder:
            location = locate(PUBLISHED[name](Path(folder)))
            baseline, source = timed(open_source, location)
            seconds, work = timed(plan, location, Options(**settings))
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())
        gigabytes, units = sum(file.size for file in source.files) / 1e9, len(work.units)
        figures = f"{gigabytes:.0f} | {units} | {seconds:.2f} | {baseline:.3f}"
        print(f"| {name} | `{flags}` | {figures} | {seconds / baseline:.0f} |", flush=True)
        del source, work


if __name__ == "__main__":
    main()
