"""From a source and options to pure data: every output file, and the units of work that fill it."""

from shardwright.planning.blueprint import Blueprint, fingerprint
from shardwright.planning.described import Described, describe_source
from shardwright.planning.folder import draft_folder
from shardwright.planning.ranks import draft_ranks
from shardwright.planning.recipe import needs_gpu_for_layout
from shardwright.planning.schedule import Schedule, schedule

__all__ = [
    "Blueprint",
    "Described",
    "Schedule",
    "describe_source",
    "draft_folder",
    "draft_ranks",
    "fingerprint",
    "needs_gpu_for_layout",
    "schedule",
]
