"""An FP8 KV cache in a folder, against the cache that transformers fills."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright.artifact import open_artifact
from tests.hf.consumer import convert, distance, loaded, our_logits, read_json, stored
from tests.support.families import tiny_source
from tests.support.local import plan_of_checkpoint
from tests.support.modern import MODERN, modern_source
from tests.support.tiny import token_ids
from tests.verification.support import verification_of

IDS = token_ids(4, 48, 5)
CACHED = {"quant": "fp8", "kv_cache": "fp8"}
OTHER_KINDS = ("deepseek", "kimi", "gemma4", "glm_moe_dsa", "glm5", "gpt_oss")


@pytest.mark.parametrize(
    ("server", "name", "shape"),
    [("vllm", "{0}_scale", (1,)), ("trtllm", "{0}_proj.{0}_scale", ())],
)
def test_the_scales_are_the_peaks_of_the_cache(server, name, shape, calibration, tmp_path):
    source = tiny_source("llama")
    _, folder = convert(source.folder, tmp_path, server=server, calibration=calibration, **CACHED)
    tensors, cache = stored(folder), source.model(IDS, use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        for side, cached in (("k", layer.keys), ("v", layer.values)):
            scale = tensors[f"model.layers.{index}.self_attn.{name.format(side)}"]
            assert (scale.shape, scale.dtype) == (shape, torch.float32)
            assert scale.item() == pytest.approx(cached.abs().max().item() / 448, 1e-3)
    if server == "trtllm":
        settings = read_json(folder / "hf_quant_config.json")["quantization"]
        assert settings["kv_cache_quant_algo"] == "FP8"


def test_compressed_tensors_rounds_the_cache_as_we_do(calibration, tmp_path):
    source, options = tiny_source("llama").folder, {"calibration": calibration, "quant": "fp8"}
    options |= {"exclude": "self_attn up_proj layers.0.* layers.1.*"}
    artifact, folder = convert(source, tmp_path / "a", kv_cache="fp8", dtype="float32", **options)
    plain = convert(source, tmp_path / "b", dtype="float32", **options)[0]
    ours = our_logits(artifact, input_ids=IDS)
    with torch.no_grad():
        theirs = loaded(folder)(IDS, use_cache=True).logits.numpy()
    assert distance(ours, theirs) < 0.5 * distance(our_logits(plain, input_ids=IDS), theirs)


def test_verification_sees_a_wrong_scale(calibration, tmp_path):
    source = tiny_source("llama").folder
    artifact, folder = convert(source, tmp_path / "a", calibration=calibration, **CACHED)
    assert verification_of(artifact).passed
    assert distance(our_logits(artifact, input_ids=IDS), tiny_source("llama").logits(IDS)) < 0.2
    [file] = folder.glob("*.safetensors")
    tensors = load_file(file)
    tensors["model.layers.1.self_attn.v_scale"] /= 448
    save_file(tensors, file)
    assert not verification_of(open_artifact(tmp_path / "a")).passed


@pytest.mark.slow
@pytest.mark.parametrize("name", MODERN)
def test_a_family_is_refused_from_its_headers_or_gets_its_scales(name, calibration, tmp_path):
    source, options = modern_source(name).folder, CACHED | {"calibration": calibration}
    if name.startswith(OTHER_KINDS):
        with pytest.raises(
            shardwright.InputError, match=r"is of another kind|no layer has attention"
        ):
            plan_of_checkpoint(source, format="hf", **options)
        return
    tensors = stored(convert(source, tmp_path / "dest", **options)[1])
    scales = [t.item() for key, t in tensors.items() if key.endswith((".k_scale", ".v_scale"))]
    assert 0 < min(scales) < max(scales) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs --calibration"), ({"kv_cache": "int8"}, "use --kv-cache fp8")],
)
def test_it_is_refused(options, message):
    with pytest.raises(shardwright.InputError, match=message):
        plan_of_checkpoint(tiny_source("llama").folder, format="hf", **CACHED | options)
