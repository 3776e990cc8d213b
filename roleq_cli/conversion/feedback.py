"""Error feedback (GPTQ). Columns are rounded in turn, and later ones make up for earlier errors.

With H = U·D·Uᵀ and U unit upper triangular, column j is rounded from w_j + Σ_{k<j} (w_k − q_k) · U[k, j].
That is GPTQ's update exactly, and needs one Cholesky factorisation and no inverse.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from roleq_cli.conversion.rounding_kernel import round_column
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.streaming_fit import VectorFit

BATCH_COLUMNS = 128


@dataclass(frozen=True, eq=False)
class Curvature:
    """A damped Hessian, with the order in which to round and its factor R·Rᵀ in that order."""

    hessian: Tensor
    order: Tensor
    factor: Tensor

    @staticmethod
    def of(hessian: Tensor, damping: float, noise: Tensor | float = 1.0) -> Curvature | None:
        """Damps `hessian` in place. The order is by falling diagonal × noise. None if it is not positive definite."""
        hessian.diagonal().add_(damping * hessian.diagonal().mean())
        order = (hessian.diagonal() * noise).argsort(descending=True, stable=True)
        backward = order.flip(0)
        lower, failure = torch.linalg.cholesky_ex(hessian[backward].index_select(1, backward).T)
        return None if failure else Curvature(hessian, order, lower.flip(0, 1))

    def shares(self) -> Tensor:
        """[k, j]: how much of the k-th error the j-th makes up for."""
        return (self.factor / self.factor.diagonal()).triu_(1)

    def solve(self, right: Tensor) -> Tensor:
        """H⁻¹ · right."""
        half_solved = torch.linalg.solve_triangular(self.factor, right[self.order], upper=True)
        return torch.linalg.solve_triangular(self.factor.T, half_solved, upper=False)[self.order.argsort()]


@dataclass(frozen=True, eq=False)
class Rounding:
    """Trits [planes, out, in], scales [planes, units], and any scales of the other axis."""

    trits: Tensor
    scales: Tensor
    cross: Tensor | None


def _row_scales(weight: Tensor, depths: Tensor) -> np.ndarray:
    """Each row's data-free scales, for as many planes as it has."""
    rows = weight.cpu().numpy()
    scales = np.zeros((int(depths.max()), len(rows)), rows.dtype)
    for depth in depths.unique().tolist():
        chosen = (depths == depth).numpy()
        fitted = fit(rows[chosen], "reader", planes=depth, threads=torch.get_num_threads())
        scales[:depth, chosen] = [fitted.scales(plane) for plane in range(depth)]
    return scales


class _RowUnits:
    """Rounds a column to scales that each row was given beforehand."""

    def __init__(self, weight: Tensor, depths: Tensor) -> None:
        self.scales = _row_scales(weight, depths)

    def round(self, column: int, values: np.ndarray, trits: np.ndarray, rounded: np.ndarray) -> None:
        round_column(values, self.scales, trits, rounded)


class _ColumnUnits:
    """Gives a column its exact or joint fit when its turn comes."""

    def __init__(self, weight: Tensor, depths: Tensor) -> None:
        dtype, self._depths = weight[:1].cpu().numpy().dtype, depths.tolist()
        self.scales = np.zeros((max(self._depths), weight.shape[1]), dtype)
        self._fit = VectorFit(len(weight), dtype)

    def round(self, column: int, values: np.ndarray, trits: np.ndarray, rounded: np.ndarray) -> None:
        depth = self._depths[column]
        self.scales[:depth, column] = self._fit.scales(values, depth)
        round_column(values, self.scales[:depth, column, None].repeat(len(values), 1), trits[:depth], rounded)


def round_matrix(weight: Tensor, curvature: Curvature | None, axis: Axis, depths: Tensor) -> Rounding:
    """Round `[out, in]` weights, each unit to its number of planes. Without a curvature, no error is fed back."""
    units = (_RowUnits if axis is Axis.ROW else _ColumnUnits)(weight, depths)
    order = curvature.order if curvature else torch.arange(weight.shape[1], device=weight.device)
    errors = weight.T[order].contiguous()  # a column's weights until it is rounded, and then its error
    trits = np.zeros((len(order), int(depths.max()), len(weight)), np.int8)
    rounded = np.empty(len(weight), units.scales.dtype)
    shares = curvature.shares() if curvature else None
    for start in range(0, len(order), BATCH_COLUMNS):
        batch = slice(start, start + BATCH_COLUMNS)
        values, own, within = errors[batch].clone(), errors[batch].cpu(), None
        if shares is not None:
            values.addmm_(shares[:start, batch].T, errors[:start])
            within = shares[batch, batch].T.contiguous().cpu()
        values = values.cpu()
        targets, left = values.numpy(), own.numpy()
        for place, column in enumerate(order[batch].tolist()):
            if within is not None and place:
                values[place].addmv_(own[:place].T, within[place, :place])
            units.round(column, targets[place], trits[column], rounded)
            left[place] -= rounded
        errors[batch] = own
    planes, scales = torch.from_numpy(trits).permute(1, 2, 0), torch.from_numpy(units.scales)
    return Rounding(planes.to(weight.device).contiguous(), scales.to(weight.device), None)
