"""The reference's own reading of today's number formats, against their libraries' readers."""

import json

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwright.sources import open_source, read_array
from shardwright.storage import locate
from shardwright.verification.references.dequantized import dequantized


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def block_fp8():
    codes, scales = torch.randn(192, 320).to(torch.float8_e4m3fn), torch.rand(2, 3)
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:192, :320]
    return {"weight": codes, "weight_scale_inv": scales}, expected


def nvfp4(codes_name, overall_name, overall):
    codes, scales = random_bytes(24, 48), torch.rand(24, 6).to(torch.float8_e4m3fn)
    values = unpack_fp4_from_uint8(codes, 24, 96, torch.float32)
    tensors = {codes_name: codes, "weight_scale": scales, overall_name: torch.tensor([overall])}
    return tensors, values * scales.float().repeat_interleave(16, 1) / 8


def mxfp4_experts():
    blocks, scales = random_bytes(3, 24, 2, 16), random_bytes(3, 24, 2, low=120, high=130)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"down_proj_blocks": blocks, "down_proj_scales": scales}, expected


def packed_int8():
    codes, scales = torch.randint(-128, 128, (24, 96), dtype=torch.int8), torch.rand(24, 3)
    tensors = {"weight_packed": pack_to_int32(codes, 8), "weight_scale": scales}
    return tensors, codes * scales.repeat_interleave(32, 1)


@pytest.mark.parametrize(
    "make",
    [
        block_fp8,
        lambda: nvfp4("weight_packed", "weight_global_scale", 8.0),
        lambda: nvfp4("weight", "weight_scale_2", 1 / 8),
        mxfp4_experts,
        packed_int8,
    ],
)
def test_the_floats_are_the_librarys(make, tmp_path):
    torch.manual_seed(0)
    tensors, expected = make()
    save_file({f"layer.{name}": t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    settings = {"config_groups": {"group_0": {"weights": {"num_bits": 8}}}}
    config = {"model_type": "llama", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [value] = dequantized(open_source(locate(tmp_path))).adapted.values()
    assert value.shape == expected.shape
    torch.testing.assert_close(torch.from_numpy(value.evaluate(read_array)), expected)
