"""What `plan` says of a DEST, of time and of the GPUs' memory."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import shardwright
from shardwright.gpus import SM_BY_NAME, memory_bytes
from shardwright.jobs.forecast.cache_sizes import of_settings
from tests.jobs.test_refusals import HEAVY
from tests.support.local import convert_locally
from tests.support.synthetic import write_llama

INT8 = {"quant": "int8", "gpu": "L40S", "builder": "none"}


def test_what_would_be_rebuilt_and_why(run, tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    write_llama(source)

    def changes(**options):
        found = shardwright.plan(source, dest, **INT8 | options).changes
        return " ".join(found.steps), "; ".join(found.reasons)

    assert changes() == ("convert publish", "DEST has no artifact")
    assert not dest.exists()
    folder = convert_locally(source, dest, **INT8).manifest.checkpoint.folder
    assert changes() == changes(gpu="L4") == ("", "")
    assert shardwright.plan(source, dest, **INT8).expected_seconds == 0
    assert changes(tp=2) == ("convert publish", "--tp was 1, and is now 2")
    assert changes(gpu="H100")[1].startswith("the weights' layout was sm80, and is now sm90")
    assert changes(builder="rtx") == ("build publish", "the artifact has no engines")
    assert changes(verify=True) == ("verify publish", "it has not passed this verification")
    (dest / folder / "rank0.safetensors").unlink()
    assert changes() == ("convert publish", f"files of {folder} are missing")
    write_llama(source, seed=1)
    said = run("plan", source, dest, "--quant", "int8", "--gpu", "L40S").out
    assert "changed in the source: config.json, model.safetensors" in said
    assert "roughly" in said


def test_a_spec_is_checked_whole_without_ray(run, llama, tmp_path):
    convert_locally(llama, tmp_path / "done", **INT8)
    entries = [
        {"dest": f"{tmp_path}/done"},
        {"dest": f"{tmp_path}/same", "gpu": "L4"},
        {"dest": f"{tmp_path}/new", "tp": 2},
        {"dest": f"{tmp_path}/twin", "tp": 2},
        {"dest": f"{tmp_path}/next", "source": f"{tmp_path}/new"},
        {"dest": f"{tmp_path}/odd", "tp": 3},
        {"dest": f"{tmp_path}/after", "source": f"{tmp_path}/odd"},
    ]
    (spec := tmp_path / "spec.json").write_text(
        json.dumps(INT8 | {"source": str(llama), "jobs": entries})
    )
    printed = run("plan", "--spec", spec, "--json", status=2).out
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [line["status"] for line in lines] == ["unchanged", *["build"] * 4, *["refused"] * 2]
    steps = [line["plan"]["changes"]["steps"][:1] for line in lines[:4]]
    assert steps == [[], ["copy"], ["convert"], ["copy"]]
    assert "--tp can be" in lines[5]["error"]
    assert "1 unchanged, 4 to build, 2 refused" in run("plan", "--spec", spec, status=2).out
    assert {path.name for path in tmp_path.iterdir()} == {"done", "spec.json"}
    script = f"""
import sys, shardwright
assert shardwright.plan_spec({str(spec)!r}, verify=True)[0].status == "build"
assert not (loaded := sys.modules.keys() & set({HEAVY})), loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_whether_llama_3_8b_fits(run, tmp_path):
    shape = {"hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256}
    size = write_llama(tmp_path, **shape, layers=32, sparse=True)

    def fit(**options):
        return shardwright.plan(tmp_path, max_seq_len=64, **options).gpu_fit

    # The model's cache is known to take 128 KiB a token.
    whole, halved = fit(gpu="L40S"), fit(gpu="L40S", tp=2)
    assert (whole.cache_bytes, halved.cache_bytes) == (8 * 64 << 17, 8 * 64 << 16)
    assert whole.fits
    assert whole.weight_bytes == pytest.approx(size, rel=1e-4)
    folder = shardwright.plan(tmp_path, gpu="L40S", format="hf").gpu_fit
    assert (folder.seq_len, folder.cache_bytes) == (96, 8 * 96 << 17)
    assert fit(gpu="L40S", max_batch_size=whole.most_sequences).fits
    assert not fit(gpu="L40S", max_batch_size=whole.most_sequences + 1).fits
    assert fit(gpu="sm89") is None
    assert "does not fit" in run("plan", tmp_path, "--gpu", "T4", "--dtype", "float16").out


def test_every_named_gpu_has_its_memory():
    assert all(map(memory_bytes, SM_BY_NAME))
    assert (memory_bytes("A100"), memory_bytes("NVIDIA A100-SXM4-80GB")) == (40e9, 80e9)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"head_dim": 20}),
        ("gemma2", {"head_dim": 20, "sliding_window": 64}),
        ("gpt_bigcode", {"multi_query": True, "num_key_value_heads": 1}),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
        ("gpt_neox", {"num_key_value_heads": None}),
    ],
)
def test_the_cache_by_settings_is_the_one_that_transformers_fills(model_type, settings):
    sizes = {"hidden_size": 48, "intermediate_size": 40, "vocab_size": 31, "pad_token_id": 0}
    heads = {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    cache = model(torch.ones(1, 5, dtype=torch.long), use_cache=True).past_key_values
    kept = (getattr(layer, side, None) for layer in cache.layers for side in ("keys", "values"))
    expected = sum(tensor.numel() for tensor in kept if tensor is not None)
    saved = json.loads(config.to_json_string())
    assert 5 * sum(layer.values for layer in of_settings({"text_config": saved})) == expected
    assert of_settings({"model_type": "mamba", "num_hidden_layers": 3}) is None
