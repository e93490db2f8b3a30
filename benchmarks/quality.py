"""Perplexity, KL divergence and top-1 agreement of each scheme on real models, beside a rival's.

python -m benchmarks.quality FOLDER [--model NAME ...] [--scheme NAME ...] [--rival PYTHON]

Results are kept in FOLDER, and only the missing ones are measured. With `--rival`, an interpreter
that has llmcompressor, its results are measured instead of ours. Both sides compute in float32,
so that only the quantisation differs from the source.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers
from huggingface_hub import snapshot_download

from benchmarks.quality_scores import ROW_TOKENS, Trial, transformers_model

MODELS = {
    "gpt2": ("openai-community/gpt2", 128),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 64),
}
"""With the largest group size that each takes."""
STATIC = {"weight_scales": "per-tensor", "activation_scales": "static"}
SCHEMES = {
    "int8": {"quant": "int8"},
    "int4": {"quant": "int4"},
    "int4-rtn": {"quant": "int4"},
    "int4-awq": {"quant": "int4-awq"},
    "smoothquant": {"quant": "smoothquant"},
    "smoothquant-static": {"quant": "smoothquant", **STATIC},
    "fp8": {"quant": "fp8"},
    "fp8-per-token": {"quant": "fp8", "activation_scales": "per-token"},
    "nvfp4": {"quant": "nvfp4", "gpu": "B200"},
    "hf-int4": {"format": "hf", "quant": "int4"},
    "hf-int4-gptq": {"format": "hf", "quant": "int4-gptq"},
    "hf-nvfp4": {"format": "hf", "quant": "nvfp4"},
    "hf-nvfp4-hessian": {"format": "hf", "quant": "nvfp4"},
    "kv-int8": {"kv_cache": "int8"},
    "kv-fp8": {"kv_cache": "fp8"},
}
UNCALIBRATED = ("int8", "int4", "int4-rtn", "fp8-per-token", "hf-int4", "hf-nvfp4")
WITHOUT_RIVAL = ("nvfp4", "hf-int4", "hf-nvfp4", "hf-nvfp4-hessian")
CALIBRATION_TOPICS = ("execmodel", "objects", "import", "debugger", "formatstrings", "types")
EVALUATION_TOPICS = ("comparisons", "calls", "attribute-access", "customization", "try", "binary")
FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]


def rows_of(tokenizer: tokenizers.Tokenizer, names: tuple[str, ...], tokens: int) -> np.ndarray:
    """A row from each topic in turn."""
    texts = [tokenizer.encode(" ".join(topics[name].split())).ids for name in names]
    starts = range(0, max(map(len, texts)), ROW_TOKENS)
    rows = [ids[at : at + ROW_TOKENS] for at in starts for ids in texts]
    return np.array([row for row in rows if len(row) == ROW_TOKENS][: tokens // ROW_TOKENS])


def prepare(folder: Path, model: str, calibration_tokens: int, tokens: int) -> Trial:
    if not (folder / "trial.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        repository, group_size = MODELS[model]
        source = snapshot_download(repository, allow_patterns=FILES)
        tokenizer = tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json")
        calibration = rows_of(tokenizer, CALIBRATION_TOPICS, calibration_tokens).tolist()
        evaluation = rows_of(tokenizer, EVALUATION_TOPICS, tokens).tolist()
        Trial(folder, source, group_size, calibration, evaluation).begin(transformers_model(source))
    return Trial.open(folder)


def measure(trial: Trial, scheme: str) -> None:
    from shardwright.runtime import load
    from tests.support.local import convert_locally

    options, dest = {"dtype": "float32", **SCHEMES[scheme]}, trial.folder / "artifact"
    if scheme in ("int4-rtn", "int4-awq", "hf-int4", "hf-int4-gptq"):
        options["group_size"] = str(trial.group_size)
    if scheme not in UNCALIBRATED:
        text = trial.folder / "calibration.jsonl"
        text.write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in trial.calibration))
        options["calibration"] = str(text)
    trial.score("ours", scheme, load(convert_locally(trial.source, dest, **options)).logits)
    shutil.rmtree(dest / "checkpoints")


def table(trial: Trial) -> str:
    lines = [
        f"{trial.folder.name}: {np.size(trial.evaluation)} tokens, calibrated on "
        f"{np.size(trial.calibration)}; source perplexity "
        f"{trial.result('source', 'none')['perplexity']:.2f}",
        "| Scheme | Perplexity | KL | Top-1 | Rival's perplexity | Rival's KL | Ours / rival's |",
    ]
    for scheme in SCHEMES:
        if ours := trial.result("ours", scheme):
            cells = [
                scheme,
                f"{ours['perplexity']:.2f}",
                f"{ours['kl']:.4f}",
                f"{ours['top1']:.1%}",
            ]
            if rival := trial.result("rival", scheme):
                ratio = ours["perplexity"] / rival["perplexity"]
                cells += [f"{rival['perplexity']:.2f}", f"{rival['kl']:.4f}", f"{ratio:.3f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--scheme", nargs="*", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--rival")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--calibration-tokens", type=int, default=1024)
    given = parser.parse_args()
    for model in given.model:
        trial = prepare(given.folder / model, model, given.calibration_tokens, given.tokens)
        side = "rival" if given.rival else "ours"
        missing = [scheme for scheme in given.scheme if not trial.result(side, scheme)]
        if model == "gpt2":
            # Servers quantise no Conv1D, so it has no quantised folder.
            missing = [scheme for scheme in missing if not scheme.startswith("hf-")]
        if given.rival:
            missing = [scheme for scheme in missing if scheme not in WITHOUT_RIVAL]
        if given.rival and missing:
            command = [given.rival, "-m", "benchmarks.quality_rival", trial.folder, *missing]
            subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
        else:
            for scheme in missing:
                measure(trial, scheme)
        print(table(trial))


if __name__ == "__main__":
    main()
