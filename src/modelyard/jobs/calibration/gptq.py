"""GPTQ: rounding a matrix one column at a time, with later columns cancelling earlier errors.

See Frantar et al., "GPTQ" (arXiv 2210.17323). The Hessian of a layer's squared output error is XᵀX,
for inputs X. With its Cholesky factor, each column's best value is a sum over the errors so far.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from modelyard.jobs.calibration.blocks import BLOCK, CODE_RANGES, Grid, fit_grid, reciprocal

# Damping, as a share of each diagonal entry and of the median one. The usual mean would be ruled by
# the few channels with massive activations.
_OWN_DAMPING, _MEDIAN_DAMPING = 0.002, 0.2


class Rounded(NamedTuple):
    grid: Grid
    codes: Tensor
    error: float  # The squared error of the outputs, for each token.


class Hessian:
    """The damped and factored XᵀX of a layer's inputs."""

    def __init__(self, inputs: Tensor) -> None:
        matrix = inputs.T @ inputs / len(inputs)
        energy = matrix.diagonal().clone()
        damping = _OWN_DAMPING * energy + _MEDIAN_DAMPING * energy.median()
        matrix.diagonal().add_(damping + 1e-6 * energy.mean() + 1e-20)
        # Columns are rounded from last to first, so the most active get the most correction.
        # Blocks stay together, so that a block's scale is fitted just before it is rounded.
        by_block = energy.view(-1, BLOCK)
        self._blocks = by_block.sum(1).argsort(stable=True)
        within = by_block[self._blocks].argsort(dim=1, stable=True)
        self._order = (within + BLOCK * self._blocks[:, None]).flatten()
        self._factor = torch.linalg.cholesky(matrix[self._order[:, None], self._order])

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows` times the inverse of the Hessian."""
        solved = torch.cholesky_solve(rows.T[self._order], self._factor)
        return solved[self._order.argsort()].T

    def round(self, matrix: Tensor, type: Type, on_block: Callable[[], None]) -> Rounded:
        columns, (low, high) = matrix.T[self._order], CODE_RANGES[type]
        pivots = self._factor.diagonal()
        errors, codes = torch.zeros_like(columns), torch.empty_like(columns)
        grids: list[Grid] = []
        error = 0.0
        for stop in range(len(columns), 0, -BLOCK):
            block = slice(stop - BLOCK, stop)
            feedback = (self._factor[block.start :, block] / pivots[block]).T
            within, earlier = feedback[:, :BLOCK], feedback[:, BLOCK:] @ errors[stop:]
            shift = torch.linalg.solve_triangular(within, earlier, upper=True)
            grid = fit_grid((columns[block] + shift).T.contiguous(), pivots[block] ** 2, type)
            scale, offset = grid.scales[:, 0], grid.offsets[:, 0]
            inverse, centered = reciprocal(scale), columns[block] - offset
            own_errors = errors[block]
            steps = zip(centered, centered + earlier, within, codes[block], own_errors, strict=True)
            for column, target, weights, code, own_error in reversed(list(steps)):
                torch.addmv(target, own_errors.T, weights, out=code)
                code.mul_(inverse).round_().clamp_(low, high)
                torch.addcmul(column, code, scale, value=-1, out=own_error)
            error += float(((within @ own_errors + earlier) * pivots[block, None]).square().sum())
            grids.insert(0, grid)
            on_block()
        blocks = self._blocks.argsort()
        scales = torch.cat([grid.scales for grid in grids], 1)[:, blocks]
        offsets = torch.cat([grid.offsets for grid in grids], 1)[:, blocks]
        codes = codes[self._order.argsort()].T.contiguous()
        return Rounded(Grid(type, scales, offsets), codes, error)
