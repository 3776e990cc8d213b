"""The best prefix of a unit's magnitudes, found by branch and bound instead of a sort.

One vector pass gives the count k and sum S of the magnitudes above a threshold, hence one candidate
S² / k. The magnitudes between two tried thresholds lie between those thresholds and have a known count
and sum, which bounds every prefix that ends among them. Only a gap whose bound reaches the best
candidate is split again. Real weights take about ten passes.
"""

import math

import numpy as np

from roleq_cli.ternary.kernels.compiling import kernel
from roleq_cli.ternary.kernels.scalars import as_bits, as_float
from roleq_cli.ternary.kernels.tally import MARK, tally

MOST_PASSES = 48  # an objective so flat that it needs more is sorted instead
_GAUSSIAN_THRESHOLD = 0.612  # times the root mean square; only a first guess
_SLACK = 1 - 1e-12  # rounding must not close a gap that holds an equal optimum

# A row of the table of tried thresholds, with the gap from it up to the row named by ABOVE.
THRESHOLD, COUNT, TOTAL, ABOVE, BOUND, SPLIT = range(6)


@kernel
def new_table() -> np.ndarray:
    return np.empty((MOST_PASSES, 6))


@kernel
def _on_grid(value: float, grid: int) -> float:
    """`value` rounded down to a multiple of `grid` in its last bits, as all the magnitudes are."""
    return as_float(as_bits(value) & -grid)


@kernel
def _bound_gap(table: np.ndarray, low: int, high: int, grid: int) -> None:
    """Bound the prefixes that end strictly inside a gap, and choose where to split it."""
    table[low, ABOVE] = high
    table[low, BOUND] = 0.0
    inside = table[low, COUNT] - table[high, COUNT]
    least, most = table[low, THRESHOLD], as_float(as_bits(table[high, THRESHOLD]) - grid)
    if inside < 2 or most <= least:
        return
    # The prefix sums lie under two lines, and S² / k is convex along each, so it peaks where they meet.
    taken = (table[low, TOTAL] - table[high, TOTAL] - inside * least) / (most - least)
    taken = min(max(taken, 1.0), inside - 1)
    total = min(table[high, TOTAL] + taken * most, table[low, TOTAL] - (inside - taken) * least)
    mean = total / (table[high, COUNT] + taken)
    table[low, BOUND] = total * mean
    # An optimum's threshold is half its mean. Keep off the ends, so that the gap shrinks.
    margin = (most - least) / 32
    split = _on_grid(min(max(mean / 2, least + margin), most - margin), grid)
    table[low, SPLIT] = max(split, as_float(as_bits(least) + grid))


@kernel
def _try_threshold(magnitudes: np.ndarray, threshold: float, table: np.ndarray, row: int) -> float:
    count, total = tally(magnitudes, threshold)
    table[row, THRESHOLD], table[row, COUNT], table[row, TOTAL] = threshold, count, total
    return total * total / count


@kernel
def _sorted_threshold(magnitudes: np.ndarray) -> float:
    rising, mark = np.sort(magnitudes), MARK if magnitudes.itemsize == 4 else 0
    total = best = threshold = 0.0
    for count in range(1, len(rising) + 1):
        magnitude = max(float(rising[-count]) - mark, 0.0)
        total += magnitude
        if total * total / count > best:
            best, threshold = total * total / count, magnitude
    return threshold


@kernel
def best_prefix(
    magnitudes: np.ndarray, largest: float, energy: float, mantissa_bits: int, table: np.ndarray
) -> tuple[float, float, float]:
    """The threshold, count and sum of the shortest prefix with the greatest S² / k. `largest` is not zero."""
    grid, length = 1 << (52 - mantissa_bits), len(magnitudes)
    table[0, THRESHOLD] = as_float(as_bits(largest) + grid)
    table[0, COUNT] = table[0, TOTAL] = 0.0
    guess = _on_grid(_GAUSSIAN_THRESHOLD * math.sqrt(energy / length), grid)
    best, best_row, rows = _try_threshold(magnitudes, guess, table, 1), 1, 2
    _bound_gap(table, 1, 0, grid)
    # The best mean is at least √(best / n), and its prefix holds nothing below half of it.
    threshold = _on_grid(math.sqrt(max(best, largest * largest) / length) / 2 * _SLACK, grid)
    gap = 0  # the first threshold lies under all gaps, and splits none
    while rows < MOST_PASSES:
        score = _try_threshold(magnitudes, threshold, table, rows)
        if score > best or (score == best and table[rows, COUNT] < table[best_row, COUNT]):
            best, best_row = score, rows
        _bound_gap(table, rows, int(table[gap, ABOVE]) if gap else 1, grid)
        if gap:
            _bound_gap(table, gap, rows, grid)
        rows += 1
        gap, highest = 0, best * _SLACK
        for row in range(1, rows):
            if table[row, BOUND] > highest:
                gap, highest = row, table[row, BOUND]
        if not gap:
            return table[best_row, THRESHOLD], table[best_row, COUNT], table[best_row, TOTAL]
        threshold = table[gap, SPLIT]
    threshold = _sorted_threshold(magnitudes)
    count, total = tally(magnitudes, threshold)
    return threshold, count, total
