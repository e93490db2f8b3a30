"""Runs a Hugging Face folder on transformers' layers, with one of them in memory at a time."""

import sys
from collections.abc import Callable

import numpy as np
import torch

from shardwright.artifact import Artifact, Limits
from shardwright.errors import InputError
from shardwright.forward.opening import folder_network
from shardwright.runtime.backend import Backend, Tensors
from shardwright.weights import Array


class FolderBackend(Backend):
    """It keeps no cache, so each pass takes the sequences from their start."""

    max_picks = sys.maxsize

    def __init__(self, artifact: Artifact) -> None:
        if artifact.manifest.model.has_cross_attention:
            raise InputError("this encoder-decoder has no blocks; load it with transformers")
        self._network = folder_network(artifact)
        self.limits = Limits(
            max_batch_size=sys.maxsize,
            max_input_len=sys.maxsize,
            max_seq_len=artifact.manifest.model.max_positions,
        )

    def encode(self, inputs: Tensors) -> Array:
        raise TypeError("a decoder has nothing to encode")

    def new_decoder(self) -> Callable[[Tensors], Array]:
        return self._decode

    def _decode(self, inputs: Tensors) -> Array:
        ids = torch.as_tensor(np.maximum(inputs["sequence_ids"], 0), dtype=torch.long)
        wanted = inputs["start_positions"][:, None] + inputs["logit_indices"]
        kept = ids.shape[1] - int(wanted.min())
        logits = self._network.logits(input_ids=ids, logits_to_keep=kept)[:, -kept:].numpy()
        return np.take_along_axis(logits, (wanted - wanted.min())[..., None], axis=1)
