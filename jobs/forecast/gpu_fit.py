"""Whether a model's weights and KV cache fit the GPUs that will serve it."""

from bisect import bisect_right
from collections.abc import Sequence

from shardwright.artifact.schema import Record
from shardwright.gpus import memory_bytes, parse_gpu
from shardwright.jobs.forecast import cache_sizes
from shardwright.jobs.forecast.cache_sizes import Cached
from shardwright.jobs.steps.planning import JobPlan
from shardwright.options import Options

USABLE = 0.9
"""The rest is for activations and the runtime, as vLLM leaves by default."""
DEFAULT_SEQ_LEN = 2048
MOST_SEQUENCES = 1 << 20


class GpuFit(Record):
    """For the rank that needs the most."""

    gpu: str
    usable_bytes: int
    weight_bytes: int
    cache_bytes: int | None
    """For `batch` sequences of `seq_len` tokens. None if the source's settings do not say."""
    batch: int
    seq_len: int
    fits: bool
    most_sequences: int | None
    """How many of that length there is room for."""


def gpu_fit(
    gpu: str, job_plan: JobPlan, rank_bytes: Sequence[int], options: Options
) -> GpuFit | None:
    """None for a compute capability, which does not say how much memory there is."""
    if (memory := memory_bytes(gpu)) is None:
        return None
    checkpoint_plan, usable = job_plan.checkpoint_plan, int(USABLE * memory)
    recipe, config = checkpoint_plan.recipe, checkpoint_plan.config
    if spec := job_plan.engine_spec:
        limits = spec.limits
        batch, seq_len, input_len = limits.max_batch_size, limits.max_seq_len, limits.max_input_len
    else:
        settings = cache_sizes.text_settings(config)
        positions = cache_sizes.count(settings, "max_position_embeddings", "n_positions")
        seq_len = options.max_seq_len or min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
        batch, input_len = options.max_batch_size, options.max_input_len or seq_len
    value_bytes = 1 if recipe.kv_cache else 4 if recipe.dtype == "float32" else 2

    def sequence_bytes(layers: list[Cached]) -> int:
        lengths = (input_len if c.is_cross else min(c.window or seq_len, seq_len) for c in layers)
        return value_bytes * sum(c.values * n for c, n in zip(layers, lengths, strict=True))

    caches = _caches(job_plan)
    each = list(map(sequence_bytes, caches)) if caches else [0] * len(rank_bytes)
    ranks = list(zip(rank_bytes, each, strict=True))

    def needed(sequences: int) -> int:
        return max(weights + sequences * cache for weights, cache in ranks)

    weights, cache = max(ranks, key=lambda rank: rank[0] + batch * rank[1])
    room = max(bisect_right(range(MOST_SEQUENCES + 1), usable, key=needed) - 1, 0)
    return GpuFit(
        gpu=parse_gpu(gpu).name,
        usable_bytes=usable,
        weight_bytes=weights,
        cache_bytes=batch * cache if caches else None,
        batch=batch,
        seq_len=seq_len,
        fits=needed(batch) <= usable,
        most_sequences=room if cache else None,
    )


def _caches(job_plan: JobPlan) -> list[list[Cached]] | None:
    """For each rank. A Hugging Face folder has one, and its model need not have blocks."""
    checkpoint_plan = job_plan.checkpoint_plan
    if checkpoint_plan.blocks is None:
        layers = cache_sizes.of_settings(checkpoint_plan.config)
        return None if layers is None else [layers]
    stacks, ranks = checkpoint_plan.blocks.stacks, checkpoint_plan.recipe.split.ranks()
    return [[c for stack in stacks for c in cache_sizes.of_blocks(stack, rank)] for rank in ranks]
