"""The flags of TensorRT-LLM's conversion scripts, rewritten as ours before parsing."""

from collections.abc import Iterator, Sequence

from shardwright.errors import InputError
from shardwright.jobs.progress import log

RENAMED = {
    "--model-dir": "--source",
    "--input-dir": "--source",
    "--weights-dir": "--source",
    "-i": "--source",
    "--output-dir": "--dest",
    "-o": "--dest",
    "--tp-size": "--tp",
    "--inference-tensor-para-size": "--tp",
    "-i-g": "--tp",
    "--pp-size": "--pp",
    "--moe-tp-size": "--moe-tp",
    "--moe-ep-size": "--moe-ep",
    "--weight-data-type": "--dtype",
    "--use-parallel-embedding": "--parallel-embedding",
    "--processes": "--workers",
    "-p": "--workers",
    "-sq": "--smoothquant",
    "--calib-dataset": "--calibration",
    "--int8-kv-cache": "--kv-cache=int8",
    "--calibrate-kv-cache": "--kv-cache=int8",
    "--fp8-kv-cache": "--kv-cache=fp8",
    "--enable-fp8": "--quant=fp8",
    "--per-channel": "--weight-scales=per-channel",
    "--per-token": "--activation-scales=per-token",
}
NEEDLESS = {
    "--load-model-on-cpu": "no model is ever loaded whole",
    "--load-by-shard": "no model is ever loaded whole",
    "--nougat": "config.json tells Nougat from mBART",
    "--per-group": "int4-awq and int4-gptq always have groups",
    "--dataset-cache-dir": "no data set is downloaded",
    "--verbose": "the log has one level",
    "--use-embedding-sharing": "each rank file holds its own head, tied or not",
}
REFUSED = {
    "--quantized-fp8-model-path": "give its scales as JSON with --fp8-scales, or use --calibration",
    "--quant-ckpt-path": "give the GPTQ or AutoAWQ folder itself as SOURCE",
    "--hf-lora-dir": "use --lora to merge the adapter, or --lora-target-modules and "
    "--max-lora-rank for adapters that TensorRT-LLM loads at run time",
}
REWRITTEN_BY_VALUE = ("--weight-only-precision", "--smoothquant", "--dtype")
DEFAULT_MARKS = {("--moe-tp", "-1"), ("--moe-ep", "-1"), ("--dtype", "auto")}


def rewrite(arguments: Sequence[str]) -> list[str]:
    """Underscores in any flag become dashes."""
    words = list(_normalised(arguments))
    for mark in DEFAULT_MARKS:
        words = _without(words, *mark)
    return _with_smoothquant(_with_weight_only(words))


def _normalised(arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word == "--":
            yield from (word, *words)
            return
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if not word.startswith("--") and flag not in RENAMED:
            yield word
        elif flag in REFUSED:
            raise InputError(f"{flag} has no single counterpart: {REFUSED[flag]}")
        elif flag in NEEDLESS:
            log.info(f"{flag} is not needed: {NEEDLESS[flag]}")
            if flag == "--dataset-cache-dir" and not equals:
                next(words, None)
        elif equals and (flag in RENAMED or flag in REWRITTEN_BY_VALUE):
            yield from (RENAMED.get(flag, flag), value)
        else:
            yield RENAMED.get(flag, flag) + equals + value


def _without(words: list[str], flag: str, value: str) -> list[str]:
    at = next((n for n in range(len(words)) if words[n : n + 2] == [flag, value]), None)
    return words if at is None else words[:at] + words[at + 2 :]


def _with_smoothquant(words: list[str]) -> list[str]:
    """The scripts' scales are per tensor and static unless a flag says otherwise."""
    if not {"--smoothquant", "--use-smooth-quant"} & set(words):
        return words
    given = {word.partition("=")[0] for word in words}
    defaults = {"--weight-scales": "per-tensor", "--activation-scales": "static"}
    added = [f"{flag}={value}" for flag, value in defaults.items() if flag not in given]
    kept = (word for word in words if word != "--use-smooth-quant")
    command, *rest = ("--smoothquant-alpha" if w == "--smoothquant" else w for w in kept)
    return [command, "--quant=smoothquant", *added, *rest]


def _with_weight_only(words: list[str]) -> list[str]:
    precision = None
    if "--weight-only-precision" in words[:-1]:
        precision = words[words.index("--weight-only-precision") + 1]
        words = _without(words, "--weight-only-precision", precision)
    if "--use-weight-only" in words:
        quant = f"--quant={precision or 'int8'}"
        return [quant if word == "--use-weight-only" else word for word in words]
    if precision:
        raise InputError(
            "--weight_only_precision does nothing without --use_weight_only; "
            f"use --quant {precision}, or leave it out"
        )
    return words
