"""The nearest level for each weight of one column."""

import numpy as np

from roleq_cli.ternary.kernels.compiling import kernel


@kernel
def round_column(values: np.ndarray, scales: np.ndarray, trits: np.ndarray, rounded: np.ndarray) -> None:
    """Fill trits [planes, n] and `rounded` with the Σ_p trits[p] · scales[p] that lie nearest to `values`."""
    kind, count = values.dtype.type, len(values)
    rest, least = np.empty(count, values.dtype), np.full(count, np.inf, values.dtype)
    choice, first, leading = np.zeros(count, np.int8), trits[0], scales[0]
    for later in range(3 ** (len(scales) - 1)):  # the later planes' trits, zeros first; the first plane's follows
        for i in range(count):
            rest[i] = values[i]
        for plane in range(1, len(scales)):
            trit, row = kind((later // 3 ** (plane - 1) + 1) % 3 - 1), scales[plane]
            for i in range(count):
                rest[i] -= trit * row[i]
        for i in range(count):
            half = leading[i] / kind(2)
            trit = kind(rest[i] > half) - kind(rest[i] < -half)
            miss = rest[i] - trit * leading[i]
            if abs(miss) < least[i]:
                least[i], choice[i], first[i], rounded[i] = abs(miss), later, np.int8(trit), values[i] - miss
    for plane in range(1, len(scales)):
        table, row_of_trits = ((np.arange(9) // 3 ** (plane - 1) + 1) % 3 - 1).astype(np.int8), trits[plane]
        for i in range(count):
            row_of_trits[i] = table[choice[i]]
