"""The tuned fit of a whole matrix on the CPU, a bounded piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from roleq_cli.ternary.bits import TRITS_PER_BYTE, Layout, payload_bytes
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.kernels.arrays import frozen
from roleq_cli.ternary.kernels.coding import encode
from roleq_cli.ternary.kernels.joint_planes import fit_joint_planes
from roleq_cli.ternary.kernels.magnitudes import LONGEST_INTEGER_UNIT, new_magnitudes
from roleq_cli.ternary.kernels.one_plane import fit_one_plane, threshold_rule_losses
from roleq_cli.ternary.keys import refuse_lost_values
from roleq_cli.ternary.loss import Loss
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.weights import Weights
from roleq_cli.ternary.workers import Workers


@dataclass(frozen=True, eq=False)
class Piece:
    """The next bytes [planes, n] and the next scales [planes, m] of a matrix, with the scales' units' loss."""

    payloads: np.ndarray
    scale_keys: np.ndarray
    loss: Loss
    weights: int  # how many the payloads cover


@dataclass(frozen=True, eq=False)
class _Levels:
    """For each unit (the last axis): the least key that takes each level, and that level's trits."""

    cutoffs: np.ndarray
    patterns: np.ndarray


def _each_unit(
    unit_kernel: Any, block: np.ndarray, axis: Axis, workers: Workers, layouts: tuple, outputs: tuple
) -> None:
    units, length = axis.units_and_length(block.shape)
    keys = frozen(block)

    def work(start: int, stop: int) -> None:
        magnitudes = new_magnitudes(length, keys.itemsize)
        unit_kernel(keys, axis is Axis.COLUMN, start, stop, *layouts, magnitudes, *outputs)

    workers.share(work, units, length)


def _total_loss(weights: Weights, losses: np.ndarray) -> Loss:
    peak = float(losses[0].max())
    if np.isnan(peak):
        weights.refuse_non_finite()
    energy, lost = (losses[1:] * (losses[0] / (peak or 1)) ** 2).sum(axis=1).tolist()
    return Loss(peak, energy, lost)


def _fit_block(weights: Weights, block: np.ndarray, layout: Layout, workers: Workers) -> tuple[_Levels, Piece]:
    planes, units = len(layout.plane_units), layout.axis.units_and_length(block.shape)[0]
    count = (3**planes - 1) // 2
    levels = _Levels(np.zeros((count, units), block.dtype), np.zeros((count, units), np.uint8))
    scale_keys, losses = np.zeros((planes, units), np.int64), np.zeros((3, units))
    _each_unit(
        fit_one_plane if planes == 1 else fit_joint_planes,
        block,
        layout.axis,
        workers,
        (weights.float_type.layout, layout.scale_type.layout),
        (levels.cutoffs, levels.patterns, scale_keys, losses),
    )
    loss = _total_loss(weights, losses)
    refuse_lost_values(scale_keys[0], losses[0] > 0, layout.scale_type)
    return levels, Piece(np.empty((planes, 0), np.uint8), scale_keys.astype(layout.scale_type.key_dtype), loss, 0)


def _encode_band(band: np.ndarray, levels: _Levels, layout: Layout, workers: Workers) -> Piece:
    planes, by_column, keys = len(layout.plane_units), layout.axis is Axis.COLUMN, frozen(band)
    payloads = np.empty((planes, payload_bytes(band.size)), np.uint8)
    workers.share(
        lambda start, stop: encode(keys, by_column, start, stop, levels.cutoffs, levels.patterns, payloads),
        payloads.shape[1],
        TRITS_PER_BYTE,
    )
    return Piece(payloads, np.empty((planes, 0), layout.scale_type.key_dtype), Loss(), band.size)


def fit_pieces(weights: Weights, layout: Layout, workers: Workers) -> Iterator[Piece]:
    """Fit `weights` to a layout whose planes all cover every unit: exactly for one, jointly for more."""
    if len(layout.plane_units) > 1 or layout.unit_length > LONGEST_INTEGER_UNIT:
        weights = weights.widened()
    strips = []
    for block in weights.blocks(layout.axis):
        levels, scales = _fit_block(weights, block, layout, workers)
        yield scales
        if block.shape[1] == weights.shape[1]:
            yield _encode_band(block, levels, layout, workers)
        else:
            strips.append(levels)
    if strips:  # trits run along rows, so none could be packed until every column was fitted
        levels = _Levels(np.hstack([s.cutoffs for s in strips]), np.hstack([s.patterns for s in strips]))
        for rows in weights.bands():
            yield _encode_band(weights.read(rows), levels, layout, workers)


def threshold_rule_loss(weights: Weights, axis: Axis, workers: Workers) -> Loss:
    """The loss of the usual rule, which keeps each unit's weights above 0.7 × mean |w| at their mean."""
    if axis.units_and_length(weights.shape)[1] > LONGEST_INTEGER_UNIT:
        weights = weights.widened()
    total = Loss()
    for block in weights.blocks(axis):
        losses = np.zeros((3, axis.units_and_length(block.shape)[0]))
        _each_unit(threshold_rule_losses, block, axis, workers, (weights.float_type.layout,), (losses,))
        total += _total_loss(weights, losses)
    return total


class VectorFit:
    """The scales of one float32 or float64 unit at a time, for callers whose next unit depends on the last."""

    def __init__(self, length: int, dtype: np.dtype) -> None:
        self._kind = FloatType(dtype.name)
        self._magnitudes, self._losses = new_magnitudes(length, dtype.itemsize), np.zeros((3, 1))

    def scales(self, unit: np.ndarray, planes: int) -> np.ndarray:
        keys, levels = frozen(unit.view(self._kind.key_dtype)[None]), ((3**planes - 1) // 2, 1)
        scale_keys = np.zeros((planes, 1), np.int64)
        outputs = (np.empty(levels, keys.dtype), np.empty(levels, np.uint8), scale_keys, self._losses)
        unit_kernel = fit_one_plane if planes == 1 else fit_joint_planes
        unit_kernel(keys, False, 0, 1, self._kind.layout, FloatType.FLOAT64.layout, self._magnitudes, *outputs)
        return scale_keys.view(np.float64)[:, 0]
