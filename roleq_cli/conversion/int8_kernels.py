"""The passes on either side of an 8-bit product, each fused with its scales and their gradient."""

import numpy as np

from roleq_cli.runtime.kernels.rows import largest_magnitude
from roleq_cli.ternary.kernels.compiling import summing_kernel


@summing_kernel
def round_rows(
    values: np.ndarray, scales: np.ndarray, partner: np.ndarray, out: np.ndarray, steps: np.ndarray, dots: np.ndarray
) -> None:
    """out · steps ≈ values · scales, with a step for each row. If `dots` has room, dots += Σ values · partner."""
    scaled = np.empty(len(scales), np.float32)
    for row in range(len(values)):
        line, rounded = values[row], out[row]
        for i in range(len(line)):
            scaled[i] = line[i] * scales[i]
        steps[row] = largest_magnitude(scaled) / np.float32(127)
        inverse = np.float32(1) / steps[row]
        for i in range(len(line)):
            rounded[i] = np.int32(np.rint(scaled[i] * inverse))
        if len(dots):
            other = partner[row]
            for i in range(len(line)):
                dots[i] += line[i] * other[i]


@summing_kernel
def rescale_rows(
    sums: np.ndarray, steps: np.ndarray, scales: np.ndarray, partner: np.ndarray, dots: np.ndarray
) -> None:
    """Turn int32 sums into float32 sums · steps · scales in place. If `dots` has room, dots += Σ result · partner."""
    scaled = np.empty(len(scales), np.float32)
    for row in range(len(sums)):
        line, step, result = sums[row], steps[row], sums[row].view(np.float32)
        for i in range(len(line)):
            scaled[i] = np.float32(line[i]) * step * scales[i]
        for i in range(len(line)):
            result[i] = scaled[i]
        if len(dots):
            other = partner[row]
            for i in range(len(line)):
                dots[i] += scaled[i] * other[i]


@summing_kernel
def round_columns(
    values: np.ndarray, shares: np.ndarray, means: np.ndarray, out: np.ndarray, steps: np.ndarray
) -> None:
    """out · steps ≈ values · shares − means, with a share for each row and a step for each column."""
    largest, scaled = np.full(len(means), 1 << 28, np.uint32), np.empty(len(means), np.float32)
    bits = scaled.view(np.uint32)
    for row in range(len(values)):
        line, share = values[row], shares[row]
        for i in range(len(line)):
            scaled[i] = line[i] * share - means[i]
        for i in range(len(line)):
            largest[i] = max(largest[i], np.uint32(bits[i] & np.uint32(0x7FFFFFFF)))
    steps[:] = largest.view(np.float32) / np.float32(127)
    inverses = np.float32(1) / steps
    for row in range(len(values)):
        line, share, rounded = values[row], shares[row], out[row]
        for i in range(len(line)):
            rounded[i] = np.int32(np.rint((line[i] * share - means[i]) * inverses[i]))


@summing_kernel
def add_rescaled(sums: np.ndarray, row_steps: np.ndarray, column_steps: np.ndarray, totals: np.ndarray) -> None:
    """The last columns of totals += sums · both steps."""
    for row in range(len(sums)):
        line, step, total = sums[row], row_steps[row], totals[row, totals.shape[1] - sums.shape[1] :]
        for i in range(len(line)):
            total[i] += np.float32(line[i]) * step * column_steps[i]
