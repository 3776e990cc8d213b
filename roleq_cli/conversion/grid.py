"""Error feedback on both sides of a matrix, towards the least tr(G·E·H·Eᵀ) for its error E.

H is the Hessian of the inputs and G that of the outputs. Along the columns this is GPTQ, which leaves the sum of
each column's own rᵀ·G·r, with r what rounding takes from it. So GPTQ is run again down each column, on G.

A unit with P planes takes an even grid of 3^P levels. Its step is a row's factor times a column's.
"""

import torch
from torch import Tensor

from roleq_cli.conversion.feedback import Curvature, Rounding
from roleq_cli.conversion.grid_kernel import round_tile
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import runs

TILE = 128
_GAUSSIAN_STEPS = (1.224, 0.534, 0.217, 0.085)  # the best for 1 to 4 planes, in standard deviations
_WIDENINGS = (1.0, 1.5, 2.5)  # for units with heavier tails
_HEADROOM = 1.07  # the errors that are fed back spread the values, and would be clipped
_TINY = 1e-30


def _levels(units: Tensor, steps: Tensor, highest: Tensor) -> Tensor:
    return (units / steps[:, None]).round_().clamp_(-highest[:, None], highest[:, None])


def _fit_steps(units: Tensor, depths: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
    """For [units, length]: each axis's factors of the step and of the highest level, as [2, n]."""
    other = units.new_ones(units.shape[1])
    if cross:
        squares = units.square()
        other = (1 / squares.mean(1).clamp_min(_TINY) @ squares).sqrt()
        other = (other / other.mean()).nan_to_num(1.0).clamp_min(1e-2)
        units = units / other
    highest, sizes = ((3**depths - 1) // 2).to(units), units.norm(dim=1) / units.shape[1] ** 0.5
    usual = (sizes * units.new_tensor(_GAUSSIAN_STEPS)[depths - 1]).clamp_min(_TINY)
    fits = []
    for widening in _WIDENINGS:
        levels = _levels(units, usual * widening, highest)
        overlap = torch.linalg.vecdot(levels, units)
        steps = overlap / torch.linalg.vecdot(levels, levels).clamp_min(1)
        fits.append(torch.stack((steps, steps * overlap)))
    steps, kept = torch.stack(fits, dim=1)
    best = steps.gather(0, kept.argmax(0, keepdim=True))[0].clamp_min(_TINY)
    return torch.stack((best, highest)), torch.stack((other, torch.ones_like(other)))


def _sweep(errors: Tensor, by_column: Tensor | None, by_row: Tensor | None, columns: Tensor, rows: Tensor) -> Tensor:
    """The levels of weights [in, out], which are left as their errors. Tiles are rounded on the host."""
    levels = torch.empty(errors.shape, dtype=torch.int8)
    tiles = runs(errors.shape[1], TILE if by_row is not None else 4 * TILE)
    own_shares = [torch.empty(0, 0) if by_row is None else by_row[tile, tile] for tile in tiles]
    of_tiles = [
        (shares.contiguous().numpy(), rows[:, tile].contiguous().numpy())
        for shares, tile in zip(own_shares, tiles, strict=True)
    ]
    for batch in runs(len(errors), TILE):
        own, values, shares = errors[batch].cpu(), errors[batch].clone(), torch.zeros(TILE, TILE)
        if by_column is not None:
            values.addmm_(by_column[: batch.start, batch].T, errors[: batch.start])
            shares = by_column[batch, batch].contiguous().cpu()
        values, steps = values.cpu(), columns[:, batch].contiguous().numpy()
        for tile, (row_shares, row_steps) in zip(tiles, of_tiles, strict=True):
            error, value = own[:, tile].contiguous(), values[:, tile].contiguous()
            offset = torch.zeros_like(value) if by_row is None else values[:, : tile.start] @ by_row[: tile.start, tile]
            level = torch.empty(value.shape, dtype=torch.int8)
            round_tile(
                error.numpy(),
                value.numpy(),
                offset.numpy(),
                shares.numpy(),
                row_shares,
                steps,
                row_steps,
                level.numpy(),
            )
            own[:, tile], values[:, tile], levels[batch, tile] = error, value, level
        errors[batch] = own
    return levels.to(errors.device)


def round_to_grid(
    weight: Tensor, inputs: Curvature | None, outputs: Curvature | None, axis: Axis, depths: Tensor, cross: bool
) -> Rounding:
    """Round float32 `[out, in]` weights. No error is fed back along a side that has no curvature."""
    by_rows, depths = axis is Axis.ROW, depths.to(weight.device)
    own, other = _fit_steps(weight if by_rows else weight.T, depths, cross)
    if inputs:
        own[0, own[0] > _TINY] *= _HEADROOM
    rows, columns = (own, other) if by_rows else (other, own)
    row_order, column_order = (
        side.order if side else torch.arange(length, device=weight.device)
        for side, length in zip((outputs, inputs), weight.shape, strict=True)
    )
    levels = _sweep(
        weight[row_order].T[column_order].contiguous(),
        inputs.shares() if inputs else None,
        outputs.shares().cpu() if outputs else None,
        columns[:, column_order].cpu(),
        rows[:, row_order].cpu(),
    )
    left, trits, scales = levels[column_order.argsort()].T[row_order.argsort()], [], []
    for plane in range(int(depths.max())):  # the levels' digits in balanced ternary
        size = (3 ** (depths - 1 - plane).clamp_min(0)).to(torch.int8)
        along = size[:, None] if by_rows else size
        trits.append((left > along // 2).to(torch.int8) - (left < -(along // 2)).to(torch.int8))
        scales.append(own[0] * size * (own[0] > _TINY))  # a zero unit has a zero scale
        left = left - trits[-1] * along
    return Rounding(torch.stack(trits), torch.stack(scales), other[0] if cross else None)
