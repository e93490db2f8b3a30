"""The decoding loop, for any back end."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from shardwright.errors import JobError
from shardwright.options import Count
from shardwright.runtime.sequences import Sequences
from shardwright.weights import Array


class Sampling(BaseModel):
    """Temperature 0 is greedy. `top_k` applies before `top_p`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: Annotated[int, Field(ge=0)] | None = None

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        if not np.isfinite(best := logits.max()):
            raise JobError(
                "the logits hold NaN or infinity. Build with --dtype bfloat16 or float32"
            )
        if self.temperature == 0:
            return int(logits.argmax())
        ranked = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            totals = np.exp((logits[ranked].astype(np.float64) - best) / self.temperature).cumsum()
        kept = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(ranked[np.searchsorted(totals, random.random() * kept)])


def decode(
    sequences: Sequences,
    prompts: list[Array],
    steps: int,
    sampling: Sampling,
    stop_tokens: set[int],
    forced: dict[int, int],
) -> list[list[int]]:
    """Each row's new tokens, up to and with its first stop token. `forced` has tokens by step.

    Each row draws from its own stream, so its tokens do not depend on when the others stop.
    """
    randoms = np.random.default_rng(sampling.seed).spawn(len(prompts))
    results: list[list[int]] = [[] for _ in prompts]
    pending = [prompt.tolist() for prompt in prompts]
    for step in range(steps):
        logits = sequences.extend(pending)
        for row in (row for row, tokens in enumerate(pending) if tokens):
            token = forced[step] if step in forced else sampling.choose(logits[row], randoms[row])
            results[row].append(token)
            pending[row] = [] if token in stop_tokens else [token]
        if not any(pending):
            break
    return results
