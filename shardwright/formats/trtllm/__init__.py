"""TensorRT-LLM checkpoints: `config.json` and a safetensors file for each rank."""

from shardwright.formats.trtllm.checkpoint import output
from shardwright.formats.trtllm.folding import folded, folded_like
from shardwright.formats.trtllm.limits import limit
from shardwright.formats.trtllm.names import rank_file, stack_folder
from shardwright.formats.trtllm.reader import RankWeights

__all__ = ["RankWeights", "folded", "folded_like", "limit", "output", "rank_file", "stack_folder"]
