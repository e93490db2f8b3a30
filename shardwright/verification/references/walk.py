"""The prompts' way through a source, piece by piece."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch

from shardwright.blocks import Outline
from shardwright.forward.network import Network, states_of
from shardwright.forward.transformers_network import TransformersNetwork
from shardwright.verification.prompts import Prompts
from shardwright.weights import Array


def network_inputs(model: Outline, prompts: Prompts) -> Iterator[dict[str, Any]]:
    """The arguments of `Network.start` for each batch."""
    decoded = prompts.for_stack(model, "decoder")
    batches = prompts.batches, decoded, prompts.given_states(model), prompts.logit_positions()
    for given, ids, states, kept in zip(*batches, strict=True):
        inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, dtype=torch.long)}
        if "encoder" in model.layers:
            encoded = torch.tensor(given, dtype=torch.long)
            yield {"input_ids": encoded, "decoder_input_ids": inputs["input_ids"]}
        elif states is not None:
            yield inputs | {"encoder_hidden_states": torch.tensor(states)}
        else:
            yield inputs | {"logits_to_keep": -(kept.start or 0)}


def expected_outputs(network: Network, model: Outline, prompts: Prompts) -> Iterator[list[Array]]:
    """By batch, for each stack's embedding, layers and ending. Each is computed when asked for."""
    passes, first = [network.start(**batch) for batch in network_inputs(model, prompts)], 0
    for role, count in model.layers.items():
        yield [np.array(forward.states.numpy()) for forward in passes]
        for index in range(first, first + count):
            with network.layer(index) as run:
                outputs = list(map(run, passes))
            yield [np.array(states_of(output).numpy()) for output in outputs]
            for forward, output in zip(passes, outputs, strict=True):
                forward.resume(output)
        first += count
        if role == "encoder":
            yield [cast(TransformersNetwork, network).encoder_states(p).numpy() for p in passes]
    kept = prompts.logit_positions()
    yield [forward.logits[:, own].numpy() for forward, own in zip(passes, kept, strict=True)]
