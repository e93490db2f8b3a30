"""Quantises each matrix of a safetensors file with ModelOpt. Run by the tools' interpreter."""

import sys

from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from modelopt.torch.quantization.utils import reduce_block_amax, reduce_block_padding
from safetensors.torch import load_file, save_file

results = {}
for name, weight in load_file(sys.argv[1]).items():
    nvfp4, nvfp4_scales, overall = NVFP4QTensor.quantize(weight.clone(), 16)
    mxfp4, mxfp4_scales = MXFP4QTensor.quantize(weight.clone(), 32)
    # Its exporter divides each block's peak in float32.
    block = {-1: 128, -2: 128}
    peaks = reduce_block_amax(reduce_block_padding(weight, block), block).float()
    fp8, fp8_scales = FP8QTensor.quantize(weight.clone(), peaks / 448, block_sizes=block)
    results |= {
        f"{name}.nvfp4": nvfp4._quantized_data,
        f"{name}.nvfp4_scales": nvfp4_scales,
        f"{name}.global_scale": overall,
        f"{name}.mxfp4": mxfp4._quantized_data,
        f"{name}.mxfp4_scales": mxfp4_scales,
        f"{name}.fp8": fp8._quantized_data,
        f"{name}.fp8_scales": fp8_scales,
    }
save_file({name: tensor.contiguous() for name, tensor in results.items()}, sys.argv[2])
