"""Several planes fitted together.

P scales give (3^P − 1) / 2 positive levels Σ t_p · a_p, and each weight takes the nearest. Two sets of
scales are tried: those of planes fitted one after another, and the best even grid (ratios of 3). Both
are improved on a histogram, by turns of nearest levels and least squares. The winner is kept only if,
rounded and on the real weights, it beats the planes fitted one after another.

A level's *pattern* has two bits a plane: 0 for a zero trit, 1 for +1 and 2 for −1.
"""

import math

import numpy as np

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.compiling import kernel
from roleq_cli.ternary.kernels.magnitudes import load_magnitudes, new_tile, unit_keys
from roleq_cli.ternary.kernels.one_plane import record_loss
from roleq_cli.ternary.kernels.prefix import best_prefix, new_table
from roleq_cli.ternary.kernels.scalars import key_of, value_of
from roleq_cli.ternary.kernels.tally import tally

_BINS = 1024
_GRID_TRIALS = 24
_GRID_SHRINK = 0.95
_TURNS = 6


@kernel
def _trit(pattern: int, plane: int) -> int:
    field = (pattern >> (2 * plane)) & 3
    return (field & 1) - (field >> 1)


@kernel
def _list_levels(scales: np.ndarray, levels: np.ndarray, patterns: np.ndarray) -> None:
    """Fill in zero and the positive levels, in rising order."""
    levels[0], patterns[0] = 0.0, 0
    for index in range(1, len(levels)):
        level, pattern, rest = 0.0, 0, index
        for plane in range(len(scales) - 1, -1, -1):  # the index in balanced ternary
            trit = (rest + 1) % 3 - 1
            rest = (rest - trit) // 3
            if scales[plane] > 0:
                level += trit * scales[plane]
                pattern |= (trit % 3) << (2 * plane)
        if level < 0:
            level, pattern = -level, ((pattern & 0x55) << 1) | ((pattern >> 1) & 0x55)
        place = index
        while levels[place - 1] > level:
            levels[place], patterns[place] = levels[place - 1], patterns[place - 1]
            place -= 1
        levels[place], patterns[place] = level, pattern if level > 0 else 0


@kernel
def _fill_histogram(magnitudes: np.ndarray, largest: float, above: np.ndarray) -> None:
    """above[b] = the count and sum of the magnitudes from b / _BINS of the largest upward."""
    above[:] = 0.0
    factor = _BINS / largest
    for magnitude in magnitudes:
        place = np.uint64(np.int64(magnitude * factor))
        above[place, 0] += 1.0
        above[place, 1] += magnitude
    for edge in range(_BINS - 1, -1, -1):
        above[edge, 0] += above[edge + 1, 0]
        above[edge, 1] += above[edge + 1, 1]


@kernel
def _gain(levels: np.ndarray, tallies: np.ndarray) -> float:
    """‖w‖² − ‖w − ŵ‖², from the count and sum above the midpoint under each level."""
    gain = 0.0
    for i in range(1, len(levels)):
        gain += (levels[i] - levels[i - 1]) * (2 * tallies[i, 1] - (levels[i] + levels[i - 1]) * tallies[i, 0])
    return gain


@kernel
def _rough_gain(levels: np.ndarray, above: np.ndarray, largest: float, tallies: np.ndarray) -> float:
    factor = _BINS / largest / 2
    for i in range(1, len(levels)):
        edge = int(min((levels[i] + levels[i - 1]) * factor + 0.5, _BINS + 1))
        tallies[i, 0], tallies[i, 1] = above[edge, 0], above[edge, 1]
    return _gain(levels, tallies)


@kernel
def _exact_gain(levels: np.ndarray, magnitudes: np.ndarray, tallies: np.ndarray) -> float:
    for i in range(1, len(levels)):
        tallies[i, 0], tallies[i, 1] = tally(magnitudes, (levels[i] + levels[i - 1]) / 2)
    return _gain(levels, tallies)


@kernel
def _least_squares(scales: np.ndarray, levels: np.ndarray, patterns: np.ndarray, tallies: np.ndarray) -> None:
    """One sweep of coordinate descent on the scales, with every weight's trits held."""
    for plane in range(len(scales)):
        pull = used = 0.0
        for i in range(1, len(levels)):
            trit, count = _trit(patterns[i], plane), tallies[i, 0] - tallies[i + 1, 0]
            pull += trit * (tallies[i, 1] - tallies[i + 1, 1] - count * levels[i])
            used += trit * trit * count
        if used > 0:
            step = max(pull / used, -scales[plane])
            scales[plane] += step
            for i in range(1, len(levels)):
                levels[i] += step * _trit(patterns[i], plane)


@kernel
def _round_scales(scales: np.ndarray, exponent: int, layout: FloatLayout) -> None:
    for plane in range(len(scales)):
        scales[plane] = value_of(key_of(scales[plane], exponent, layout, False), exponent, layout)


@kernel
def _one_after_another(
    left: np.ndarray, exponent: int, layout: FloatLayout, table: np.ndarray, scales: np.ndarray
) -> None:
    """The scales of planes that each fit exactly what the earlier ones `left`, as they are stored."""
    scales[:] = 0.0
    for plane in range(len(scales)):
        largest = energy = 0.0
        for magnitude in left:
            largest = max(largest, magnitude)
            energy += magnitude * magnitude
        if largest < 1e-100:  # its square would soon vanish, and it is nothing beside the first plane
            return
        threshold, count, total = best_prefix(left, largest, energy, 52, table)
        scales[plane] = total / count
        _round_scales(scales, exponent, layout)
        scale = scales[plane]
        for i in range(len(left)):
            left[i] = abs(left[i] - scale) if left[i] >= threshold else left[i]


@kernel
def _even_grid(
    above: np.ndarray, largest: float, widest: float, levels: np.ndarray, tallies: np.ndarray, scales: np.ndarray
) -> None:
    """The scales of the best even grid that reaches `largest`, or reaches at most `widest`."""
    best, best_step = -1.0, 0.0
    for trial in range(_GRID_TRIALS + 1):
        reach = min(largest, widest) * _GRID_SHRINK ** (trial - 1) if trial else largest
        for i in range(len(levels)):
            levels[i] = i * reach / (len(levels) - 1)
        gain = _rough_gain(levels, above, largest, tallies)
        if gain > best:
            best, best_step = gain, levels[1]
    for plane in range(len(scales)):
        scales[plane] = best_step * 3.0 ** (len(scales) - 1 - plane)


@kernel
def fit_joint_planes(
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
    """As `fit_one_plane`, for float32 or float64 keys and as many planes as `scale_keys` has rows."""
    planes, size = len(scale_keys), len(cutoffs) + 1
    tile, table, left = new_tile(keys, by_column), new_table(), np.empty(len(magnitudes))
    above, tallies = np.empty((_BINS + 2, 2)), np.zeros((size + 1, 2))
    levels, level_patterns, trials = np.empty(size), np.empty(size, np.int64), np.empty((3, planes))
    for unit in range(start, stop):
        weights = unit_keys(keys, unit, start, stop, tile)
        exponent, largest, energy = load_magnitudes(weights, layout, magnitudes)
        if not largest > 0:
            record_loss(losses, unit, exponent, largest, energy, 0.0)
            continue
        for i in range(len(left)):
            left[i] = magnitudes[i]
        _one_after_another(left, exponent, scale_layout, table, trials[0])
        for plane in range(planes):
            trials[1, plane] = trials[0, plane]
        _fill_histogram(magnitudes[: len(weights)], largest, above)
        widest = (planes + 2) * math.sqrt(energy / len(weights))
        _even_grid(above, largest, widest, levels, tallies, trials[2])

        challenger, best = 1, -1.0
        for trial in range(1, 3):
            for turn in range(_TURNS + 1):
                if turn:
                    _least_squares(trials[trial], levels, level_patterns, tallies)
                _list_levels(trials[trial], levels, level_patterns)
                gain = _rough_gain(levels, above, largest, tallies)
            if gain > best:
                challenger, best = trial, gain
        _round_scales(trials[challenger], exponent, scale_layout)

        best = -1.0
        for trial in (0, challenger):
            scales = trials[trial]
            storable = scales[0] > 0 and key_of(scales.max(), exponent, scale_layout, False) < scale_layout.infinity
            _list_levels(scales, levels, level_patterns)
            gain = _exact_gain(levels, magnitudes, tallies)
            if trial == 0 or (storable and gain > best):
                best = gain
                for plane in range(planes):
                    scale_keys[plane, unit] = key_of(scales[plane], exponent, scale_layout, False)
                for i in range(1, size):
                    cutoffs[i - 1, unit] = key_of((levels[i] + levels[i - 1]) / 2, exponent, layout, True)
                    patterns[i - 1, unit] = level_patterns[i]
        record_loss(losses, unit, exponent, largest, energy, best)
