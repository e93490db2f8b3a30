"""Hugging Face folders: the source's own tensors and settings, cast or quantised."""

from shardwright.formats.hf.reader import FolderWeights, require_graphs

__all__ = ["FolderWeights", "require_graphs"]
