"""One packed matrix held against its source: its error, and a proof that its fit is the optimum."""

import math
from dataclasses import dataclass

import numpy as np

from roleq_cli.checkpoint.contents import Description, Fit
from roleq_cli.checkpoint.packed_file import PackedFile
from roleq_cli.ternary.definition import is_exact_fit
from roleq_cli.ternary.expanding import dense_keys, row_runs
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.kernels.arrays import frozen
from roleq_cli.ternary.kernels.distance import squared_distance
from roleq_cli.ternary.keys import values_of
from roleq_cli.ternary.loss import Loss
from roleq_cli.ternary.packing import trits_at
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.streaming_fit import threshold_rule_loss
from roleq_cli.ternary.weights import Weights
from roleq_cli.ternary.workers import Workers, runs

SAMPLED_UNITS = 8
_PROOF_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class Comparison:
    """`unproved` is the first unit that was found not to be the exact fit."""

    loss: Loss
    rule_loss: Loss
    proved_units: int
    unproved: int | None


def _stored_loss(packed: PackedFile, matrix: Description, weights: Weights, rule: Loss, workers: Workers) -> Loss:
    """With the energy and the peak that the threshold rule's pass has found."""
    exact_type = matrix.layout.scale_type if matrix.layout.is_simple else FloatType.FLOAT64
    factor = math.ldexp(1.0, -min(max(math.frexp(rule.peak)[1], -900), 900))

    def lost(rows: slice) -> float:
        ours, theirs = (dense_keys(packed.matrix(matrix), rows, exact_type, saturate=True), frozen(weights.read(rows)))
        return squared_distance(ours.ravel(), exact_type.layout, theirs.ravel(), weights.float_type.layout, factor)

    total = sum(workers.in_order(lost, row_runs(packed.matrix(matrix))))
    return Loss(rule.peak, rule.energy, total / (rule.peak * factor or 1) ** 2)


def _failing_units(packed: PackedFile, matrix: Description, weights: Weights, units: np.ndarray) -> np.ndarray:
    layout, columns = matrix.layout, matrix.layout.shape[1]
    keys, trits = [], []
    for rows in weights.bands():
        if layout.axis is Axis.COLUMN:
            keys.append(weights.read(rows)[:, units])
            positions = np.arange(rows.start, rows.stop)[:, None] * columns + units
        elif len(inside := units[(units >= rows.start) & (units < rows.stop)]):
            keys.append(weights.read(rows)[inside - rows.start])
            positions = inside[:, None] * columns + np.arange(columns)
        else:
            continue
        trits.append(trits_at(packed.matrix(matrix).planes[0].payload, positions))
    values, codes = values_of(np.vstack(keys), weights.float_type), np.vstack(trits)
    if layout.axis is Axis.COLUMN:
        values, codes = values.T.copy(), codes.T.copy()
    scale_keys = packed.matrix(matrix).planes[0].scale_keys[units]
    scales = values_of(scale_keys, layout.scale_type).astype(np.float64)
    kind = layout.scale_type.layout
    exponents = np.where(scales == 0, -kind.bias, np.frexp(scales)[1] - 1)
    steps = np.ldexp(1.0, np.maximum(exponents, 1 - kind.bias) - kind.mantissa_bits)
    return units[~is_exact_fit(values, codes, scales, steps)]


def compare(
    packed: PackedFile, matrix: Description, weights: Weights, sampler: np.random.Generator | None, workers: Workers
) -> Comparison:
    """Prove an exact fit on the units that `sampler` draws, or without one on all."""
    layout = matrix.layout
    rule_loss = threshold_rule_loss(weights, layout.axis, workers)
    loss = _stored_loss(packed, matrix, weights, rule_loss, workers)
    if matrix.fit is not Fit.EXACT:
        return Comparison(loss, rule_loss, 0, None)
    units = np.arange(layout.units)
    if sampler and layout.units > SAMPLED_UNITS:
        units = np.sort(sampler.choice(layout.units, SAMPLED_UNITS, replace=False))
    groups = runs(len(units), max(_PROOF_WEIGHTS // layout.unit_length, 1))
    failing = np.concatenate(
        list(workers.in_order(lambda run: _failing_units(packed, matrix, weights, units[run]), groups))
    )
    return Comparison(loss, rule_loss, len(units) - len(failing), int(failing[0]) if len(failing) else None)
