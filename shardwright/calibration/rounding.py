"""GPTQ's way through a model. A layer is run for its Hessians, and again once it is rounded."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwright import kernels
from shardwright.calibration.gptq import gptq, rounded
from shardwright.calibration.measuring import advance, expert_by_expert, in_turn, non_finite
from shardwright.calibration.stored import CalibrationStore
from shardwright.forward.lazy import tensor_of
from shardwright.forward.opening import source_network
from shardwright.planning.calibration_gptq import GptqCalibration
from shardwright.quantization.statistics import LEAST_EXPERT_TOKENS
from shardwright.sources import read_array
from shardwright.weights import Array
from shardwright.weights.weight import Weight


class Rounder:
    """Matrices that servers fuse have one input, and so one Hessian and one file of codes."""

    def __init__(self, store: CalibrationStore, batches: Sequence[Array], device: str) -> None:
        assert isinstance(store.calibration, GptqCalibration)
        self._store, self._plan, self._device = store, store.calibration, device
        self._values = {weight.name: weight.value for weight in self._plan.table}
        self._network = source_network(
            self._plan.source, self._tap, device=device, values=self._values
        )
        self._network.held_expert_bytes = 0
        ids = (torch.tensor(batch, dtype=torch.long, device=device) for batch in batches)
        self._passes = [self._network.start(input_ids=batch) for batch in ids]
        self._waiting: dict[str, tuple[int, list[Weight]]] = {}
        """The groups of the layer that are not rounded yet, with their numbers."""
        self._sums: dict[str, tuple[Tensor, int]] = {}
        """Their Hessians and counts of tokens, so far."""
        self._expert: int | None = None
        self._rare: list[str] = []

    def run(self) -> Iterator[str]:
        """Stores what is missing. Yields the experts that saw too few tokens for GPTQ."""
        unfitted = self._store.unfitted_layers()
        for index in range(max(unfitted, default=-1) + 1):
            groups = self._plan.groups(index)
            if index in unfitted:
                self._round_layer(index, groups)
                yield from dict.fromkeys(self._rare)
            if index < unfitted[-1]:
                stored = self._store.codes(index)
                members = (weight for group in groups.values() for weight in group)
                self._values |= {w.name: self._plan.rounded(w, stored) for w in members}
                advance(self._network, index, self._passes)

    def _round_layer(self, index: int, groups: dict[str, list[Weight]]) -> None:
        self._waiting = {name: (n, members) for n, (name, members) in enumerate(groups.items())}
        self._rare = []
        has_experts = any(members[0].role == "experts" for members in groups.values())
        # An expert's Hessians must be complete before the next one's are begun.
        together = len(self._passes) if has_experts else None
        with self._network.layer(index) as run:
            for _ in expert_by_expert(run, self._passes, together):
                pass
        for group in list(self._waiting):
            self._round(group)
        self._store.keep_scales(index, {})

    def _tap(self, tensors: Sequence[str], expert: int | None, x: Tensor) -> Tensor:
        in_turn(tensors, expert, x)
        if expert is not None and expert != self._expert:
            self._expert = expert
            for group in [g for g in self._sums if self._waiting[g][1][0].role == "experts"]:
                self._round(group)
        rows = x.flatten(0, -2)
        for group in self._waiting.keys() & {name.removesuffix(".weight") for name in tensors}:
            hessian, tokens = self._sums.get(group) or (rows.new_zeros(2 * [rows.shape[1]]), 0)
            self._sums[group] = hessian.addmm_(rows.T, rows), tokens + len(rows)
        return x

    def _round(self, group: str) -> None:
        (number, members), plan = self._waiting.pop(group), self._plan
        index, dtype = members[0].layer or 0, getattr(torch, plan.dtype)
        weight = torch.cat([tensor_of(w.value, read_array) for w in members]).to(self._device)
        hessian, tokens = self._sums.pop(group, (weight.new_zeros(1, 1), 0))
        if not (weight.sum().isfinite() and hessian.diagonal().isfinite().all()):
            raise non_finite(index, members[0].name)
        if tokens >= LEAST_EXPERT_TOKENS and hessian.diagonal().mean() > 0:
            codes, scales = gptq(weight, hessian, tokens, plan.group_size, dtype)
        else:
            codes, scales = rounded(weight, plan.group_size, dtype)
            self._rare += [group.rpartition(".")[0]] if members[0].role == "experts" else []
        heights, tensors = [member.value.shape[0] for member in members], {}
        for member, own, steps in zip(
            members, codes.cpu().split(heights), scales.cpu().split(heights), strict=True
        ):
            tensors[f"{member.name}.words"] = kernels.pack_words(own.numpy())
            tensors[f"{member.name}.scales"] = steps.numpy()
        self._store.keep_codes(index, number, tensors)
