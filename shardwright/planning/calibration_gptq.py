"""What GPTQ has to round, the memory that it takes, and how its codes reach the table."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from shardwright.binding import Config
from shardwright.binding.table import decoder_config
from shardwright.errors import JobError
from shardwright.planning.calibration import Scales, TableCalibration
from shardwright.quantization.gptq import Gptq
from shardwright.weights import Quantized
from shardwright.weights.attached import attach_scales
from shardwright.weights.derived import NIBBLES, Nibbles
from shardwright.weights.weight import Weight

REVISION = 1
"""Raise this whenever a fix changes the codes."""
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")


@dataclass(frozen=True, kw_only=True)
class GptqCalibration(TableCalibration):
    """Each layer depends on the rounding of those before it, so no statistics are stored."""

    group_size: int
    dtype: str

    def groups(self, index: int) -> dict[str, list[Weight]]:
        groups = defaultdict(list)
        for weight in self.table:
            if weight.layer == index and weight.quant:
                groups[weight.group].append(weight)
        return groups

    def rounded(self, weight: Weight, stored: Scales) -> Quantized:
        if f"{weight.name}.words" not in stored:
            raise JobError(
                f"some of GPTQ's codes are gone; remove {self.scales_folder} and run again"
            )
        words, scales = (stored[f"{weight.name}.{part}"].view() for part in ("words", "scales"))
        return Quantized(Nibbles(words, 1, tuple(range(NIBBLES)), weight.value.shape[1]), scales)

    def fitted(self, scales: Scales) -> list[Weight]:
        def with_codes(weight: Weight) -> Weight:
            if weight.quant is None:
                return weight
            found, (codes, steps) = self.rounded(weight, scales), Gptq(weight.quant).needed_scales
            kinds = {codes: found.values, steps: found.scales}
            return replace(weight, value=attach_scales(weight.value, kinds))

        return list(map(with_codes, self.table))

    @property
    def measuring_bytes(self) -> int:
        """With a layer's Hessians, one expert's among them, and the work on its largest group.

        Where experts are rounded, every token waits among them, with a mask of its choices.
        """
        hessians, work, experts = 0, 0, 0
        for index in self.layers:
            squares, of_experts = Counter[bool](), set()
            for name, members in self.groups(index).items():
                inputs, is_expert = members[0].value.shape[1], members[0].role == "experts"
                size = inputs * sum(member.value.shape[0] for member in members)
                work = max(work, 3 * inputs**2 + 4 * size)
                squares[is_expert] += inputs**2
                of_experts |= {name.rpartition(".")[0]} if is_expert else set()
            hessians = max(hessians, squares[False] + squares[True] // max(len(of_experts), 1))
            experts = max(experts, len(of_experts))
        config = decoder_config(Config(self.source.config))
        chosen = max(config.values.get(key) or 0 for key in CHOSEN_EXPERTS) or 8
        waiting = 6 * self.state_size + (2 * chosen + 2) * experts if experts else 0
        return super().measuring_bytes + 4 * (hessians + work + self.tokens * waiting)
