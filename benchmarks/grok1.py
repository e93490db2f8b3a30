"""The whole of Grok-1, with synthetic weights, from S3 to S3 through the real command.

    python -m benchmarks.grok1 [--layers N] [--only tp8|ep8|engine] [--folder DIR]

The 770 files have the release's headers and sizes. Their matrices are 4 MiB of noise, repeated by
the server in `s3_sink`, which shares this machine and discards what it has checked. `engine` builds
one layer's engine for rank 0 of 8.
"""

import argparse
import json
import shutil
import time

import numpy as np

import shardwright
from benchmarks.build_memory import only_rank, ours, peaks
from benchmarks.commands import MIB, build, flags_of, heading, row, scratch
from benchmarks.s3_sink import MATRIX_ELEMENTS, Sink
from shardwright.engines import predicted_build_bytes
from shardwright.weights import DTYPES
from tests.support.checkpoints import write_grok1
from tests.support.local import convert_locally

SPLITS = {"tp8": {"tp": 8}, "ep8": {"tp": 8, "pp": 2, "moe_ep": 8}}


def write_source(folder, layers, fill_matrices=False):
    """Scales, norms and routers are random. The token table is a hole, and by default matrices."""
    random = np.random.default_rng(0)

    def payload(name, dtype, shape):
        if np.prod(shape) < MATRIX_ELEMENTS:
            return random.uniform(1e-4, 2e-4, shape).astype(DTYPES[dtype])
        if fill_matrices and dtype == "int8":
            return np.resize(random.integers(-128, 128, 1_000_003, np.int8), shape)
        return None

    write_grok1(folder, {"num_hidden_layers": layers}, payload)
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))
    return folder


def check(sink):
    """Beyond the sink's own rules: every source byte was read, and the manifest is true."""
    faults = list(sink.faults)
    for key in (key for key in sink.objects if key.startswith("source/")):
        reached = 0
        for start, stop in sorted(sink.served[key]):
            reached = max(reached, stop) if start <= reached else reached
        if reached != sink.objects[key].size:
            faults.append(f"byte {reached} of {key} was never read")
    checkpoint = json.loads(sink.objects["dest/manifest.json"].path.read_text())["checkpoint"]
    for entry in checkpoint["files"]:
        found = sink.objects[f"dest/{checkpoint['folder']}/{entry['name']}"]
        if (found.size, found.crc32) != (entry["size"], entry["crc32"]):
            faults.append(f"the manifest is wrong about {entry['name']}")
    assert not faults, faults


def convert(folder, source, options):
    plan = shardwright.plan(source, gpu="H100", builder="none", **options)
    with Sink(folder) as sink, sink.serving():
        sink.offer(source)
        before = time.process_time()
        cost = build("s3://sink/source", "s3://sink/dest", *flags_of(options))
        sink_seconds = time.process_time() - before
    check(sink)
    files, requests = sink.finished.values(), sink.requests
    read = sum(b - a for key in sink.served if "source/" in key for a, b in sink.served[key])
    sizes = [part.size / MIB for parts in files for part in parts[:-1]]
    figures = {
        "GB read": f"{read / 1e9:.1f}",
        "GB written": f"{sum(part.size for parts in files for part in parts) / 1e9:.1f}",
        "seconds": f"{cost.seconds:.0f}",
        "CPU seconds of the actors": f"{cost.actor_cpu_seconds:.0f}",
        "CPU seconds of the server": f"{sink_seconds:.0f}",
        "an actor's peak, MiB": cost.actor_peak_bytes // MIB,
        "predicted by `plan`, MiB": plan.convert_memory_bytes // MIB,
        "the driver's peak, MiB": cost.driver_peak_bytes // MIB,
        "units": plan.units,
        "requests": dict(requests),
        "most parts in a file": max(map(len, files)),
        "parts but the last, MiB": f"{min(sizes):.1f} to {max(sizes):.1f}",
    }
    heading("", f"`{' '.join(flags_of(options))}`")
    for figure in figures.items():
        row(*figure)


def build_engine(folder):
    source = write_source(folder / "layer", 1, fill_matrices=True)
    artifact = convert_locally(source, dest := folder / "converted", tp=8)
    shutil.rmtree(source)
    size, start = max(file.size for file in artifact.manifest.checkpoint.files), time.perf_counter()
    peak, _ = peaks(ours, dest)
    seconds = time.perf_counter() - start
    sizes = (
        size,
        (dest / "engine").stat().st_size,
        peak,
        predicted_build_bytes(only_rank(dest)[1], size),
    )
    heading("rank's file, MiB", "engine, MiB", "peak, MiB", "predicted, MiB", "seconds")
    row(*(size // MIB for size in sizes), f"{seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--only", choices=[*SPLITS, "engine"])
    parser.add_argument("--folder", help="where to put 25 GB for a while")
    arguments = parser.parse_args()
    with scratch(arguments.folder) as folder:
        source = write_source(folder / "source", arguments.layers)
        sizes = [path.stat().st_size for path in (source / "ckpt-0").iterdir()]
        print(f"{len(sizes)} files, {sum(sizes):,} bytes")
        for name, options in SPLITS.items():
            if arguments.only in (None, name):
                convert(folder, source, options)
        if arguments.only in (None, "engine"):
            build_engine(folder)


if __name__ == "__main__":
    main()
