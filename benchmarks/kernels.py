"""The CPU kernels against memcpy, in bytes per second of their input, or output if larger.

python -m benchmarks.kernels [--only PATTERN] [--repeats N] [--one-core]
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from shardwright import kernels
from shardwright.kernels.arrays import Array

# One of Grok-1's expert matrices: far larger than any cache.
INPUTS, OUTPUTS = 6144, 32768


@dataclass(frozen=True)
class Case:
    """`run(band, out=buffer)` takes any band of the columns of `source`, which is [K, N]."""

    name: str
    source: Array
    run: Callable[..., object]
    output_bits: int
    target: float | None = None


def gaussian(shape: tuple[int, int], dtype: type) -> Array:
    sample = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)
    return placed(np.resize(sample, shape))


def placed(array: Array) -> Array:
    """A copy that starts on a cache line, as the converter's buffers do."""
    copy = kernels.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy


def cases() -> Iterator[Case]:
    for dtype in (np.float16, ml_dtypes.bfloat16):
        stored = gaussian((OUTPUTS, INPUTS), dtype)
        views = (("[out, in]", stored.T, 0.5), ("[in, out]", stored.reshape(INPUTS, -1), 0.55))
        for orientation, weight, target in views:
            for bits in (8, 4):
                for kernel in (kernels.quantize, kernels.quantize_measured):
                    name = f"{kernel.__name__} {weight.dtype} int{bits} {orientation}"
                    yield Case(
                        name, weight, partial(kernel, bits=bits, layout="sm80"), bits, target
                    )

    integers = stored.view(np.int8).ravel()[: INPUTS * OUTPUTS].reshape(INPUTS, OUTPUTS)
    pack = partial(kernels.pack, mode="w8a16", layout="sm80")
    yield Case("pack int8 [in, out]", integers, pack, 8, 0.55)
    yield Case("pack int8 [out, in]", integers.reshape(OUTPUTS, INPUTS).T, pack, 8)

    def by_rows(kernel: Callable[..., object], argument: float, band: Array, out: Array) -> None:
        kernel(band.T, argument, out=out)

    for kernel, argument in (
        (kernels.round_to_int8, 1e-3),
        (kernels.round_to_fp8, 1e-3),
        (kernels.quantize_groups, 128),
    ):
        name = f"{kernel.__name__} bfloat16 [out, in]"
        yield Case(name, stored.T, partial(by_rows, kernel, argument), 8)

    yield from block_cases(stored)

    def cast(dtype: type, band: Array, out: Array) -> None:
        kernels.cast(band.T, out.view(dtype))

    same, half = partial(cast, ml_dtypes.bfloat16), partial(cast, np.float16)
    yield Case("cast bfloat16 to bfloat16", stored.T, same, 16)
    yield Case("cast bfloat16 to float16", stored.T, half, 16)
    yield Case("cast bfloat16 to float16, transposing", stored.reshape(INPUTS, -1), half, 16, 0.55)
    yield Case("cast float32 to float16", gaussian((OUTPUTS // 2, INPUTS), np.float32).T, half, 16)


def block_cases(stored: Array) -> Iterator[Case]:
    """The formats with a scale per block, from a bfloat16 [N, K], and their inverses."""

    def by_rows(kernel: Callable[..., object], band: Array, out: Array) -> None:
        kernel(band.T, out=out)

    inputs = np.random.default_rng(0).normal(size=(INPUTS // 16, 64, 16)).astype(np.float32)
    overall = kernels.nvfp4_global_scale(kernels.peak(stored), "modelopt")
    nvfp4 = partial(kernels.quantize_nvfp4, global_scale=overall, dialect="modelopt")
    divided = partial(nvfp4, global_scale=1 / overall, dialect="compressed-tensors")
    mxfp4 = partial(kernels.quantize_mxfp4, dialect="compressed-tensors")
    fp8, words = kernels.quantize_fp8_blocks, kernels.quantize_words
    plain: dict[str, tuple[Callable[..., object], int]] = {
        "nvfp4, ModelOpt's": (nvfp4, 4),
        "mxfp4, compressed-tensors'": (mxfp4, 4),
        "fp8 blocks of 128, float32 scales": (fp8, 8),
        "int4 groups of 128": (partial(words, bits=4, group_size=128), 4),
    }
    variants: dict[str, tuple[Callable[..., object], int]] = {
        "nvfp4, compressed-tensors'": (divided, 4),
        "mxfp4, ModelOpt's": (partial(mxfp4, dialect="modelopt"), 4),
        "fp8 blocks of 128, source scales": (partial(fp8, scales="source"), 8),
        "fp8 blocks of 32, powers of two": (partial(fp8, block=(32, 32), scales="power-of-two"), 8),
        "int4 groups of 32": (partial(words, bits=4, group_size=32), 4),
        "int8 groups of 64": (partial(words, bits=8, group_size=64), 8),
    }
    searched: dict[str, tuple[Callable[..., object], int]] = {
        "nvfp4, searched": (partial(nvfp4, search=True), 4),
        "nvfp4, by a diagonal": (partial(nvfp4, search=True, hessian=inputs[:, 0].ravel() ** 2), 4),
        "nvfp4, by Hessians": (partial(nvfp4, search=True, hessian=inputs.mT @ inputs), 4),
        "mxfp4, searched": (partial(mxfp4, search=True), 4),
    }
    for view, weight, table, target in (
        ("bfloat16 [out, in]", stored.T, plain | variants, 0.5),
        ("bfloat16 [out, in]", stored.T, searched, None),
        ("bfloat16 [in, out]", stored.reshape(INPUTS, -1), plain, None),
        ("float16 [out, in]", gaussian(stored.shape, np.float16).T, plain, 0.5),
    ):
        for name, (kernel, bits) in table.items():
            yield Case(f"{name}: {view}", weight, partial(by_rows, kernel), bits, target)
    yield Case("peak: bfloat16", stored.T, lambda band, out: kernels.peak(band), 0)

    def with_scales(kernel: Callable[..., object], scales: Array, band: Array, out: Array) -> None:
        kernel(band.T, scales[: len(scales) * band.shape[1] // OUTPUTS], out=out)

    half = ml_dtypes.bfloat16
    from_nvfp4 = partial(kernels.dequantize_nvfp4, global_scale=overall, dialect="modelopt")
    relabel = partial(kernels.mxfp4_to_nvfp4, global_scale=2.0**-12, dialect="modelopt")
    for name, quantize, kernel, bits in (
        ("nvfp4 to bfloat16", nvfp4, partial(from_nvfp4, dtype=half), 32),
        ("mxfp4 to bfloat16", mxfp4, partial(kernels.dequantize_mxfp4, dtype=half), 32),
        ("fp8 blocks to bfloat16", fp8, partial(kernels.dequantize_fp8_blocks, dtype=half), 16),
        ("mxfp4 to nvfp4", mxfp4, relabel, 8),
    ):
        codes, scales, _ = quantize(stored)
        yield Case(name, codes.T, partial(with_scales, kernel, scales), bits)


def best_seconds(
    runs: list[Callable[[], object]], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Taking turns, so that a busy spell on the machine cannot favour one of them."""
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = clock()
            run()
            best[index] = min(best[index], clock() - start)
    return best


def in_bands(
    pool: ThreadPoolExecutor, run: Callable[..., object], source: Array, out: Array, count: int
) -> None:
    """Give each of `count` threads a band of the columns."""
    bands = zip(np.split(source, count, axis=1), np.split(out, count), strict=True)
    list(pool.map(lambda band: run(band[0], out=band[1]), bands))


def measure(
    case: Case, buffer: Array, pool: ThreadPoolExecutor, repeats: int, one_core: bool
) -> str:
    out = buffer[: case.source.size * case.output_bits // 8]
    raw = case.source.ravel("K").view(np.uint8)[None]
    if out.size > raw.size:
        raw = placed(np.resize(raw, (1, out.size)))
    jobs = (
        (lambda band, out: np.copyto(out, band[0]), raw, buffer[: raw.size]),
        (case.run, case.source, out),
    )
    runs = [partial(in_bands, pool, *job, threads) for threads in (1, 2) for job in jobs]
    if one_core:
        copy, kernel = best_seconds(runs[:2], repeats, time.process_time)
        speed_ups = ""
    else:
        copy, kernel, two_copies, two_kernels = best_seconds(runs, repeats)
        speed_ups = f" {kernel / two_kernels:.2f} | {copy / two_copies:.2f} |"
    return (
        f"| {case.name} | {raw.size / kernel / 1e9:.1f} | {raw.size / copy / 1e9:.1f} "
        f"| {copy / kernel:.2f} | {case.target or ''} |{speed_ups}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name matches this pattern")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--one-core", action="store_true", help="use CPU time, for a busy machine")
    options = parser.parse_args()
    buffer = placed(np.ones(2 * INPUTS * OUTPUTS, np.uint8))
    titles = ["kernel", "GB/s", "memcpy GB/s", "ratio", "target"]
    if not options.one_core:
        print("The last two columns are speed-ups over one thread.\n")
        titles += ["two threads", "memcpy, two threads"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with ThreadPoolExecutor(2) as pool:
        for case in cases():
            if re.search(options.only, case.name):
                print(measure(case, buffer, pool, options.repeats, options.one_core), flush=True)


if __name__ == "__main__":
    main()
