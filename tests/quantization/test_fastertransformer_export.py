"""A FasterTransformer folder that holds int8 weights and scales beside its floats."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwright import InputError
from shardwright.runtime import load
from tests.quantization.support import rank_tensors, relative_error
from tests.support.families import write_source
from tests.support.local import convert_locally, plan_of_checkpoint

HIDDEN, INNER, RANKS = 256, 320, 2
QKV = "attention.query_key_value"
SHAPES = {
    QKV: (HIDDEN, 3 * HIDDEN // RANKS),
    "attention.dense": (HIDDEN // RANKS, HIDDEN),
    "mlp.dense_h_to_4h": (HIDDEN, INNER // RANKS),
    "mlp.dense_4h_to_h": (INNER // RANKS, HIDDEN),
}
INPUT_PEAK, OUTPUT_PEAK = 6, 7


def export(stem, module):
    """As TensorRT-LLM's exporter names and computes them."""

    def save(suffix, values, dtype=np.float32):
        np.asarray(values).astype(dtype).tofile(f"{stem}.{suffix}.bin")

    by_input = module.endswith(("dense", "4h_to_h"))
    shards = np.array([np.fromfile(f"{stem}.weight.{r}.bin", np.float32) for r in range(RANKS)])
    shards = shards.reshape(RANKS, *SHAPES[module])
    columns = np.abs(shards).max((0, 1) if by_input else 1, keepdims=True)
    whole = saved_whole = np.abs(shards).max()
    if module == QKV:
        thirds = columns.reshape(RANKS, 3, -1).max((0, 2))
        whole, saved_whole = thirds.repeat(HIDDEN // RANKS), thirds.repeat(HIDDEN)
    save("scale_x_orig_quant", 127 / INPUT_PEAK)
    save("scale_y_quant_orig", OUTPUT_PEAK / 127)
    for name, factor in (("w_quant_orig", 1), ("y_accum_quant", INPUT_PEAK / OUTPUT_PEAK)):
        save(f"scale_{name}", saved_whole / 127 * factor)
        for rank, peaks in enumerate(columns):
            save(f"scale_{name}.col" + ("" if by_input else f".{rank}"), peaks / 127 * factor)
    for suffix, peaks in (("int8", whole), ("int8.col", columns)):
        for rank, codes in enumerate(np.rint(shards * 127 / peaks)):
            save(f"weight.{suffix}.{rank}", codes, np.int8)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    written = write_source("ft-gpt", tmp_path_factory.mktemp("export"))
    for layer in range(3):
        for module in SHAPES:
            export(written.folder / f"model.layers.{layer}.{module}", module)
    return written


@pytest.mark.parametrize(
    ("weights", "activations", "tp"),
    [("per-channel", "static", 2), ("per-tensor", "static", 4), ("per-tensor", "per-token", 1)],
)
def test_its_integers_and_scales_are_used_without_calibration(
    tmp_path, source, weights, activations, tp
):
    options = {"weight_scales": weights, "activation_scales": activations, "kv_cache": "int8"}
    artifact = convert_locally(source.folder, tmp_path, quant="smoothquant", tp=tp, **options)
    stem = f"model.layers.1.mlp.dense_h_to_4h.weight.int8{'.col' * (weights == 'per-channel')}"
    shards = [np.fromfile(source.folder / f"{stem}.{r}.bin", np.int8) for r in range(RANKS)]
    expected = np.concatenate([shard.reshape(HIDDEN, -1).T for shard in shards])
    ranks = [rank_tensors(artifact, rank) for rank in range(tp)]
    found = np.concatenate([rank["transformer.layers.1.mlp.fc.weight"] for rank in ranks])
    assert_array_equal(found, expected)
    cache_scale = ranks[0]["transformer.layers.1.attention.kv_cache_scaling_factor"]
    assert cache_scale == np.float32(OUTPUT_PEAK / 127)
    inputs = source.inputs()
    assert relative_error(load(artifact).logits(**inputs), source.logits(**inputs)) < 0.06


def test_its_scales_take_the_factor_of_unscaled_scores(tmp_path, source):
    changes = {"scale_attn_weights": False}
    (tmp_path / "changes.json").write_text(json.dumps(changes))
    options = {"quant": "smoothquant", "activation_scales": "static", "builder": "none"}
    plain, folded = (
        rank_tensors(convert_locally(source.folder, tmp_path / name, **options, **more))
        for name, more in (("plain", {}), ("folded", {"config": tmp_path / "changes.json"}))
    )
    qkv, factors = "transformer.layers.1.attention.qkv", np.repeat([32**0.5, 1, 1], HIDDEN)
    assert_array_equal(folded[f"{qkv}.weight"], plain[f"{qkv}.weight"])
    for name in (f"{qkv}.per_channel_scale", f"{qkv}.bias"):
        np.testing.assert_allclose(folded[name], plain[name] * factors, rtol=1e-2)


def test_a_missing_file_is_named_and_text_calibrates_afresh(source, calibration):
    (source.folder / "model.layers.2.attention.dense.scale_y_accum_quant.col.bin").unlink()
    with pytest.raises(InputError, match=r"lacks model\.layers\.2\.attention\.dense\.scale_y_acc"):
        plan_of_checkpoint(source.folder, quant="smoothquant")
    assert plan_of_checkpoint(
        source.folder, quant="smoothquant", calibration=calibration
    ).calibration
