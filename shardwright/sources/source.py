"""What indexing a checkpoint yields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.storage.store import File, Location
from shardwright.weights import Expr, StoredTensor

Container = Literal["safetensors", "torch", "distributed", "grok1", "fastertransformer"]


@dataclass(frozen=True)
class Source:
    """A checkpoint of which only the headers and the settings have been read."""

    location: Location
    container: Container
    config: dict[str, Any]
    """As `config.json` holds it, with the user's overrides. `model_type` names the family."""
    generation_config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    files: tuple[File, ...]
    """Every file that was read for the weights and the settings."""
    other_files: tuple[File, ...]
    """The rest of the folder, and what matters in its subfolders, but for what `--ignore` drops."""
    subfolders: tuple[str, ...] = ()
    adapted: dict[str, Expr] = field(default_factory=dict)
    """The tensors that a job's adapter changes or adds, oriented as the source stores them."""
    ignored_files: tuple[str, ...] = ()
    ignored_tensors: tuple[str, ...] = ()
    """What `--ignore` has dropped, by the names that it is stored under."""
