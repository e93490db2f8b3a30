"""A published model, ready to run."""

import os
from typing import Any

import numpy as np

from shardwright.artifact import Artifact, open_artifact
from shardwright.errors import InputError, UnsupportedError
from shardwright.forward import require_transformers
from shardwright.options import checked
from shardwright.runtime.backend import Backend, Tensors
from shardwright.runtime.cpu import CpuBackend
from shardwright.runtime.generation import Generation, Request
from shardwright.runtime.inputs import float_array, padded, require_at_most, token_rows
from shardwright.runtime.sequences import Sequences
from shardwright.runtime.tokenizer import Tokenizer
from shardwright.weights import Array


class LoadedModel:
    """All ranks of an artifact. Ids from `vocab_size` on stand for the rows of `prompt_table`."""

    def __init__(self, artifact: Artifact, backend: Backend) -> None:
        self.artifact, self._backend = artifact, backend
        self._model, self.limits = artifact.manifest.model, backend.limits
        self._generation = Generation(self)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._generation.tokenizer

    def generate(
        self,
        prompts: Any = None,
        *,
        encoder_states: Any = None,
        prompt_table: Any = None,
        **settings: Any,
    ) -> Any:
        """The continuation alone: a text for a text, texts for texts, and ids for rows of ids.

        An encoder takes the prompts; `encoder_states` stand in for them. `settings` are those of
        `Request`. Ids end with the stop token that was reached, and a text before it.
        """
        context = {"encoder_states": encoder_states, "prompt_table": prompt_table}
        return self._generation.run(prompts, checked(Request, settings), **context)

    def logits(
        self,
        input_ids: Any,
        encoder_input_ids: Any = None,
        encoder_states: Any = None,
        *,
        prompt_table: Any = None,
    ) -> Array:
        """float32 `[batch, tokens, vocab]`."""
        sequences = self.start(encoder_input_ids, encoder_states, prompt_table=prompt_table)
        return sequences.feed(input_ids)

    def start(
        self, encoder_input_ids: Any = None, encoder_states: Any = None, *, prompt_table: Any = None
    ) -> Sequences:
        """Empty sequences, to be fed step by step through the KV cache."""
        table: Tensors = {}
        if prompt_table is not None:
            width = self._model.hidden_size
            rows = table["prompt_table"] = float_array(
                "prompt_table", prompt_table, ("rows",), width
            )
            limit = self.limits.max_prompt_embedding_table_size
            require_at_most(len(rows), limit, "rows of the prompt table")
        self._check_encoder_inputs(encoder_input_ids is not None, encoder_states is not None)
        context = {} if "encoder" in self._model.layers else table
        if encoder_input_ids is not None:
            context |= self._encode(encoder_input_ids, table)
        elif encoder_states is not None:
            width = self._model.hidden_size
            states = float_array("encoder_states", encoder_states, ("batch", "tokens"), width)
            require_at_most(states.shape[1], self.limits.max_input_len, "encoder states")
            context |= {"encoder_states": states, "encoder_mask": np.ones(states.shape[:2], bool)}
        return Sequences(self._backend, self._model.vocab_size, context)

    def _check_encoder_inputs(self, has_ids: bool, has_states: bool) -> None:
        family = self._model.family
        if not self._model.has_cross_attention:
            if has_ids or has_states:
                raise InputError(f"{family} is only a decoder; give it no encoder input")
        elif "encoder" not in self._model.layers:
            if has_ids or not has_states:
                raise InputError(f"{family} comes without its encoder; give it encoder_states")
        elif has_ids == has_states:
            raise InputError(f"{family} needs either encoder_input_ids or encoder_states")

    def _encode(self, input_ids: Any, table: Tensors) -> Tensors:
        encoder, limits = self._model, self.limits
        id_limit = encoder.vocab_size + len(table.get("prompt_table", ()))
        ids = padded(token_rows("encoder_input_ids", input_ids, id_limit))
        require_at_most(len(ids), limits.max_batch_size, "rows")
        longest = min(limits.max_input_len, encoder.max_positions)
        require_at_most(ids.shape[1], longest, "tokens for the encoder")
        states = self._backend.encode(
            table | {"input_ids": np.maximum(ids, 0), "sequence_ids": ids}
        )
        return {"encoder_states": states, "encoder_mask": ids >= 0}


def load(dest: str | os.PathLike[str] | Artifact) -> LoadedModel:
    """The model at a URL or in a folder, to be run on the CPU. The source is not needed.

    A model with blocks runs on our graphs, and any other on transformers' layers.
    """
    artifact = dest if isinstance(dest, Artifact) else open_artifact(dest)
    if artifact.manifest.checkpoint.recipe.format == "fastertransformer":
        raise InputError(
            "a checkpoint in the fastertransformer format has no graphs to run; build the same "
            "source with --format trtllm"
        )
    try:
        return LoadedModel(artifact, CpuBackend(artifact))
    except UnsupportedError:
        require_transformers("running this family")
    from shardwright.runtime.folder import FolderBackend

    return LoadedModel(artifact, FolderBackend(artifact))
