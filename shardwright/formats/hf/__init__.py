"""Hugging Face folders: the source's own tensors and settings, cast or quantised."""

from shardwright.formats.hf.reader import FolderWeights

__all__ = ["FolderWeights"]
