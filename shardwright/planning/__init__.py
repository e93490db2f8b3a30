"""From a source and options to pure data: every output file and its tensors."""

from shardwright.planning.checkpoint import CheckpointPlan, fingerprint
from shardwright.planning.folder import plan_folder
from shardwright.planning.ranks import plan_ranks
from shardwright.planning.recipe import needs_gpu_for_layout
from shardwright.planning.source_model import SourceModel, describe_source

__all__ = [
    "CheckpointPlan",
    "SourceModel",
    "describe_source",
    "fingerprint",
    "needs_gpu_for_layout",
    "plan_folder",
    "plan_ranks",
]
