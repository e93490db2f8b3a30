"""GPTQ's arithmetic: each input's weights are rounded in turn, to cancel the earlier ones' errors.

With the Hessian as R Rᵀ and R upper triangular, the outputs' squared error is |(W - Q) R|², and
its k-th term involves only the first k inputs. So one Cholesky factor serves, with no inverse.
"""

import torch
from torch import Tensor

BLOCK_INPUTS = 128
BAND_ELEMENTS = 1 << 18
DAMPING = 0.1
SHRINKAGE = 0.5
"""Times inputs over tokens, it is added to the diagonal: few tokens show false correlations."""
CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
MOST_STEPS = 2
"""How far a code may be from the nearest. With the least ratio, it bounds a weight's error."""


def gptq(
    weight: Tensor, hessian: Tensor, tokens: int, group_size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """int8 codes `[N, K]`, and float32 scales `[N, groups]` that `dtype` holds exactly.

    `hessian` is the sum of xᵀx over `tokens`, and is overwritten. The strongest inputs go first,
    but groups stay runs of neighbours, which is static act-order.
    """
    diagonal = hessian.diagonal()
    order = diagonal.argsort(descending=True, stable=True)
    hessian /= diagonal.mean()
    diagonal += DAMPING + diagonal * SHRINKAGE * len(order) / tokens
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
    places, pivots = order.argsort(), factor.diagonal().clone()
    factor /= pivots
    scales = searched_scales(weight, pivots.square()[places], group_size, dtype)
    # A row holds an input's weights until it is rounded, and their errors afterwards.
    errors, by_group = weight.T[order].contiguous(), scales.T.contiguous()
    codes = torch.empty_like(errors, dtype=torch.int8)
    for start in range(0, len(order), BLOCK_INPUTS):
        block = slice(start, start + BLOCK_INPUTS)
        rows, steps = errors[block], by_group[order[block] // group_size]
        targets = torch.addmm(rows, factor[:start, block].T, errors[:start])
        inverses = _inverses(steps)
        nearest = (rows * inverses).round_()
        lows, highs = ((nearest + reach).clamp_(-8, 7) for reach in (-MOST_STEPS, MOST_STEPS))
        shares = factor[block, block].T.contiguous()
        for k, target in enumerate(targets):
            target.addmv_(rows[:k].T, shares[k, :k])
            target.mul_(inverses[k]).round_().clamp_(lows[k], highs[k])
            rows[k].addcmul_(target, steps[k], value=-1)
        codes[block] = targets
    return codes[places].T.contiguous(), scales


def rounded(weight: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `gptq`, for a matrix of whose inputs nothing is known."""
    scales = searched_scales(weight, torch.ones_like(weight[0]), group_size, dtype)
    codes = _nearest(weight.unflatten(1, (-1, group_size)), scales[..., None])
    return codes.flatten(1).to(torch.int8), scales


def searched_scales(weight: Tensor, costs: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """For each group, the clipping of least squared error. `costs` weighs each input's."""
    found, costs = [], costs.view(-1, group_size)
    for band in weight.split(max(BAND_ELEMENTS // weight.shape[1], 1)):
        groups = band.unflatten(1, (-1, group_size))
        whole = torch.maximum(groups.amax(-1) / 7.5, groups.amin(-1) / -8.5).abs()
        candidates = torch.stack([(whole * ratio).to(dtype).float() for ratio in CLIP_RATIOS])
        losses = [
            _nearest(groups, scales).mul_(scales).sub_(groups).square_().mul_(costs).sum(-1)
            for scales in candidates[..., None]
        ]
        found.append(candidates.gather(0, torch.stack(losses).min(0, keepdim=True).indices)[0])
    return torch.cat(found)


def _nearest(values: Tensor, scales: Tensor) -> Tensor:
    return (values * _inverses(scales)).round_().clamp_(-8, 7)


def _inverses(scales: Tensor) -> Tensor:
    """A group of zeros has the scale 0, and gets codes of 0."""
    return scales.reciprocal().nan_to_num_(posinf=0)
