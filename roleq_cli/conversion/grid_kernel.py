"""Error feedback along both axes within one tile of a matrix. Tiles are [columns, rows]."""

import numpy as np

from roleq_cli.ternary.kernels.compiling import summing_kernel


@summing_kernel
def round_tile(
    errors: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    column_shares: np.ndarray,
    row_shares: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    levels: np.ndarray,
) -> None:
    """Give each weight the level nearest to its value plus its offset, and pass on what that leaves.

    `errors` comes as the weights, and is left as weight − rounded. `values` comes with earlier tiles' columns
    made up for, and is left as value − rounded. `offsets` is what earlier tiles' rows ask for.
    `columns` and `rows` are [2, n]: the factors of the step and of the highest level.
    `row_shares` is empty if rows make up for nothing.
    """
    steps, inverses, limits = rows[0], np.float32(1) / rows[0], rows[1]
    wanted = np.empty(len(steps), np.float32)
    for column in range(len(errors)):
        step, limit = columns[0, column], columns[1, column]
        error, value, offset, level = errors[column], values[column], offsets[column], levels[column]
        for earlier in range(column):
            share, left = column_shares[earlier, column], errors[earlier]
            for i in range(len(value)):
                value[i] += share * left[i]
        for i in range(len(value)):
            wanted[i] = value[i] + offset[i]
        inverse = np.float32(1) / step
        if len(row_shares):
            for row in range(len(value)):
                highest = limit * limits[row]
                nearest = min(max(np.rint(wanted[row] * (inverses[row] * inverse)), -highest), highest)
                miss, shares = value[row] - nearest * (steps[row] * step), row_shares[row]
                level[row] = np.int8(nearest)
                for i in range(len(value)):  # zero up to the diagonal; a whole line runs in vector lanes
                    wanted[i] += miss * shares[i]
        else:
            for i in range(len(value)):
                highest = limit * limits[i]
                level[i] = np.int32(min(max(np.rint(wanted[i] * (inverses[i] * inverse)), -highest), highest))
        for i in range(len(value)):
            rounded = np.float32(level[i]) * (steps[i] * step)
            error[i] -= rounded
            value[i] -= rounded
