"""Walks a source and a Hugging Face folder side by side, on transformers' layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright import models
from shardwright.artifact import Artifact, Verification
from shardwright.artifact.verification import PieceErrors
from shardwright.blocks import Outline
from shardwright.forward.network import Pass
from shardwright.forward.opening import folder_network, source_network
from shardwright.tensors import Array
from shardwright.verification.accounting import Accounts
from shardwright.verification.gate import Gate
from shardwright.verification.measures import agreement, centred, token_errors
from shardwright.verification.origin import Original
from shardwright.verification.prompts import Prompts, make_prompts
from shardwright.verification.ranges import Peaks


def compare_folder(
    artifact: Artifact, original: Original, gate: Gate, piece_done: Callable[[], None]
) -> Verification:
    prompts = make_prompts(artifact, original.source.config, gate.prompts)
    walk, pieces = _Walk(artifact, original, prompts), []
    for piece in walk.pieces():
        pieces.append(piece)
        piece_done()
    measured = agreement(prompts.scored(walk.logits))
    return gate.verdict(artifact.manifest, "transformers", prompts, pieces, measured)


class _Walk:
    """Each batch makes three passes: the source's; the folder's; and the folder's again, in which
    each layer is given the source's input, to show that layer's own error."""

    logits: list[tuple[Array, Array]]
    """By batch: the folder's and the source's."""

    def __init__(self, artifact: Artifact, original: Original, prompts: Prompts) -> None:
        source, self._model = original.source, artifact.manifest.model
        if original.adapter:
            source = models.with_adapter(source, original.adapter)[0]
        self._accounts = Accounts(models.table_of(source), artifact.weights)
        self._source, self._folder = source_network(source), folder_network(artifact, self._tap)
        self._folder.watch(lambda name, output: self._see(f"the output of {name}", output))
        self._peaks, self._kept = Peaks(), prompts.logit_positions()
        inputs = list(_inputs(self._model, prompts))
        self._theirs, self._ours, self._fed = (
            [network.start(**batch) for batch in inputs]
            for network in (self._source, self._folder, self._folder)
        )

    def pieces(self) -> Iterator[PieceErrors]:
        found, expected = ([p.states for p in side] for side in (self._ours, self._theirs))
        stacks = self._model.layers
        yield self._piece(f"{next(iter(stacks))} embedding", (), found, found, expected)
        names = [f"{role} layer {n}" for role, count in stacks.items() for n in range(count)]
        for index, name in enumerate(names):
            yield self._layer(index, name)
        ours, fed, theirs = (self._logits(side) for side in (self._ours, self._fed, self._theirs))
        self.logits = list(zip(ours, theirs, strict=True))
        own, accumulated, wanted = (
            list(map(centred, side, theirs)) for side in (fed, ours, theirs)
        )
        yield self._piece("decoder ending", None, own, accumulated, wanted)

    def _layer(self, index: int, name: str) -> PieceErrors:
        given = [forward.states.clone() for forward in self._theirs]
        with self._source.layer(index) as run:
            expected = list(map(run, self._theirs))
        with self._folder.layer(index) as run:
            own, accumulated = list(map(run, self._fed)), list(map(run, self._ours))
        states = (list(map(_states, side)) for side in (own, accumulated, expected))
        piece = self._piece(name, self._source.tensors(index), *states, given=given)
        outputs = (*accumulated, *deepcopy(expected), *expected)
        for forward, output in zip((*self._ours, *self._fed, *self._theirs), outputs, strict=True):
            forward.resume(output)
        return piece

    def _piece(
        self, name: str, tensors: Iterable[str] | None, *sides: Sequence[Any], given: Any = None
    ) -> PieceErrors:
        own, accumulated, expected = ([np.asarray(batch) for batch in side] for side in sides)
        before = [np.asarray(batch) for batch in given] if given else [None] * len(expected)
        if tensors is not None:
            self._peaks.add("the residual stream", max(float(abs(x).max()) for x in accumulated))
        worst_float, worst_quantized = self._accounts.worst(tensors)
        peak, self._peaks = self._peaks.largest, Peaks()
        return PieceErrors(
            name=name,
            graph_error=0,
            worst_float=worst_float,
            worst_quantized=worst_quantized,
            own_error=np.concatenate(list(map(token_errors, own, expected, before))).mean(),
            accumulated_error=np.concatenate(list(map(token_errors, accumulated, expected))).mean(),
            peak=peak,
        )

    def _logits(self, passes: list[Pass]) -> list[Array]:
        return [p.logits[:, kept].numpy() for p, kept in zip(passes, self._kept, strict=True)]

    def _tap(self, names: Sequence[str], expert: int | None, x: Tensor) -> Tensor:
        self._see(f"the input of {names[0].removesuffix('.weight')}", x)
        return x

    def _see(self, activation: str, values: Tensor) -> None:
        if values.is_floating_point() and values.numel():
            self._peaks.add(activation, float(values.abs().max()))


def _states(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _inputs(model: Outline, prompts: Prompts) -> Iterator[dict[str, Any]]:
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
