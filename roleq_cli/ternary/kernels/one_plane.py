"""The exact fit of many units, and the threshold rule that it is compared with."""

import math

import numpy as np

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.compiling import kernel
from roleq_cli.ternary.kernels.magnitudes import load_magnitudes, new_tile, unit_keys
from roleq_cli.ternary.kernels.prefix import best_prefix, new_table
from roleq_cli.ternary.kernels.scalars import key_of, value_of
from roleq_cli.ternary.kernels.tally import tally

RULE_THRESHOLD = 0.7  # times the mean magnitude


@kernel
def record_loss(losses: np.ndarray, unit: int, exponent: int, largest: float, energy: float, gain: float) -> None:
    """Store the largest magnitude, then ‖w‖² and ‖w − ŵ‖² over its square."""
    losses[0, unit] = math.ldexp(largest, exponent)
    if largest > 0:
        losses[1, unit] = energy / (largest * largest)
        losses[2, unit] = max(energy - gain, 0.0) / (largest * largest)


@kernel
def fit_one_plane(
    keys: np.ndarray,
    by_column: bool,
    start: int,
    stop: int,
    layout: FloatLayout,
    scale_layout: FloatLayout,
    magnitudes: np.ndarray,
    cutoffs: np.ndarray,
    patterns: np.ndarray,
    scale_keys: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Fit units `start` to `stop`, and fill their columns of the last four arrays."""
    tile, table = new_tile(keys, by_column), new_table()
    for unit in range(start, stop):
        exponent, largest, energy = load_magnitudes(unit_keys(keys, unit, start, stop, tile), layout, magnitudes)
        gain = 0.0
        if largest > 0:
            threshold, count, total = best_prefix(magnitudes, largest, energy, layout.mantissa_bits, table)
            cutoffs[0, unit] = key_of(threshold, exponent, layout, True)
            patterns[0, unit] = 1
            scale_keys[0, unit] = key_of(total / count, exponent, scale_layout, False)
            scale = value_of(scale_keys[0, unit], exponent, scale_layout)
            gain = scale * (2 * total - scale * count)
        record_loss(losses, unit, exponent, largest, energy, gain)


@kernel
def threshold_rule_losses(
    keys: np.ndarray,
    by_column: bool,
    start: int,
    stop: int,
    layout: FloatLayout,
    magnitudes: np.ndarray,
    losses: np.ndarray,
) -> None:
    """The loss of keeping the weights above 0.7 × mean |w|, at their mean magnitude."""
    tile = new_tile(keys, by_column)
    for unit in range(start, stop):
        weights = unit_keys(keys, unit, start, stop, tile)
        exponent, largest, energy = load_magnitudes(weights, layout, magnitudes)
        gain = 0.0
        if largest > 0:
            threshold = RULE_THRESHOLD * tally(magnitudes, 0.0)[1] / len(weights)
            count, total = tally(magnitudes, np.nextafter(threshold, np.inf))
            gain = total * total / count
        record_loss(losses, unit, exponent, largest, energy, gain)
