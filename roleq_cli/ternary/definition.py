"""The exact fit as it is defined. It shares no code with the tuned fit, which is held against it."""

import numpy as np

TIE_TOLERANCE = 1e-10


def _normalised(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Magnitudes below 1, so that no sum or square overflows, and the exponents that restore them."""
    magnitudes = np.abs(units.astype(np.float64))
    exponents = np.frexp(magnitudes.max(axis=1))[1]
    return np.ldexp(magnitudes, -exponents[:, None]), exponents


def plain_fit(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The trits [units, n] and float64 scales [units] with the least ‖w − a·t‖² for each row w.

    Over the prefixes S of the magnitudes in falling order, S* = argmax (Σ_S |w|)² / |S|, the shortest
    among equals. Then a is the mean of |w| over S*, and t is sign(w) on S* and zero elsewhere.
    """
    magnitudes, exponents = _normalised(units)
    falling = -np.sort(-magnitudes, axis=1)
    sums = falling.cumsum(axis=1)
    last = (sums**2 / np.arange(1, units.shape[1] + 1)).argmax(axis=1)
    rows = np.arange(len(units))
    chosen = magnitudes >= falling[rows, last, None]
    return (np.sign(units) * chosen).astype(np.int8), np.ldexp(sums[rows, last] / (last + 1), exponents)


def _gain_and_scale(units: np.ndarray, trits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised energy that the trits capture at their best scale, and that scale."""
    magnitudes, exponents = _normalised(units)
    overlap = (magnitudes * np.sign(units) * trits).sum(axis=1)
    scale = overlap / np.maximum(np.count_nonzero(trits, axis=1), 1)
    return np.abs(overlap) * scale, np.ldexp(scale, exponents)


def is_exact_fit(units: np.ndarray, trits: np.ndarray, scales: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each row, whether its trits are optimal and its scale is their mean, rounded to `steps`."""
    best_gain, _ = _gain_and_scale(units, plain_fit(units)[0])
    gain, mean = _gain_and_scale(units, trits)
    optimal = (gain >= best_gain * (1 - TIE_TOLERANCE)) & ((best_gain > 0) | ~trits.any(axis=1))
    return optimal & (np.abs(scales - mean) <= steps / 2 + np.abs(mean) * 1e-12)
