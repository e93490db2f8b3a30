"""How NVFP4's inputs are treated, and where transformers misreads a folder that servers load."""

from collections.abc import Iterator, Sequence

from shardwright.weights.quant import NVFP4, NVFP4_STATIC
from shardwright.weights.scales import INPUT_SCALE
from shardwright.weights.weight import Weight

LOAD_DEQUANTIZED = "quantization_config=CompressedTensorsConfig(dequantize=True)"
WITH_STACKED_EXPERTS = ("gemma4", "gemma4_text", "qwen3_vl_moe")


def caveats(family: str, table: Sequence[Weight]) -> Iterator[str]:
    written = [weight for weight in table if not weight.stored]
    if any(weight.quant == NVFP4 for weight in written):
        yield (
            "The inputs of NVFP4 layers stay in 16 bits. --activation-scales static lets Blackwell "
            "multiply in four."
        )
    if any(w.quant == NVFP4_STATIC and not INPUT_SCALE.is_on(w.value) for w in written):
        yield "The inputs of NVFP4 layers have a global scale of 1, which clips them at 2688."
    if any(w.role == "experts" and w.quant and w.quant.weights.has_global_scale for w in table):
        yield (
            "transformers 5.27 drops the global scales of NVFP4 experts without an error. Serve "
            "this folder with vLLM, SGLang or TensorRT-LLM."
        )
    if family in WITH_STACKED_EXPERTS and any(w.role == "experts" and w.quant for w in written):
        yield (
            "transformers 5.27 reads this family's experts only as stacked floats, and fills these "
            "at random. Serve this folder with vLLM, or give --exclude experts."
        )
    if not any(weight.quant and weight.quant.weights.is_integer for weight in table):
        return
    if family == "gpt_bigcode":
        yield f"transformers 5.27 loads StarCoder's packed integers only with {LOAD_DEQUANTIZED}."
    if any(w.role == "experts" and not w.quant and w.name.endswith(".weight") for w in table):
        yield (
            "transformers 5.27 cannot load experts in floating point beside packed integers. It "
            "can with --quant fp8."
        )
