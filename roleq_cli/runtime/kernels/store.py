"""The arrays in which kernels find packed matrices, and the room that they work in.

A matrix's later planes are further rows that are added into chosen outputs, or further columns that are
fed by chosen inputs. So each is one wider matrix of trits, with a scale before and after.
"""

from typing import NamedTuple

import numpy as np

from roleq_cli.runtime.kernels.cpu import GROUP, PANEL, TILE
from roleq_cli.ternary.kernels.arrays import aligned_zeros

# The fields of a matrix's row in the table: sizes, then offsets into the other arrays.
OUTPUTS, INPUTS, ROWS, COLUMNS, PANELS, GROUPS, HADAMARD, CODES, BEFORE, AFTER, BIAS, FURTHER, FIELDS = range(13)
ABSENT = -1


class Store(NamedTuple):
    table: np.ndarray
    codes: np.ndarray
    floats: np.ndarray
    indices: np.ndarray


class Room(NamedTuple):
    """Inputs are a sum of *terms*, each of 8-bit integers times a step. A step of zero is an unused term."""

    opens: np.ndarray  # [tokens]: whether each begins its sequence, which the caller says
    inputs: np.ndarray  # [matrices, terms, tokens, columns]
    steps: np.ndarray  # [matrices, terms, tokens]
    surpluses: np.ndarray  # [matrices, terms, tokens, 2]: in each total of the token alone, and in a tile
    products: np.ndarray  # [matrices, tokens, rows]
    spare: np.ndarray  # [workers, 2, columns]
    digits: np.ndarray  # [workers, a decoded panel]
    starts: np.ndarray  # [workers, PANEL]: of a decoded panel's totals
    totals: np.ndarray  # [workers, TILE × PANEL]


def new_room(table: np.ndarray, matrices: int, terms: int, tokens: int, workers: int) -> Room:
    """For so many of these matrices at once."""

    # An odd number of cache lines keeps the tokens' rows out of each other's cache sets.
    columns, rows = 64 * (int(table[:, GROUPS].max()) * GROUP // 64 + 1 | 1), int(table[:, PANELS].max()) * PANEL + 16
    return Room(
        np.zeros(tokens, bool),
        aligned_zeros(np.int8, matrices, terms, tokens, columns),
        aligned_zeros(np.float32, matrices, terms, tokens),
        aligned_zeros(np.int32, matrices, terms, tokens, 2),
        aligned_zeros(np.float32, matrices, tokens, rows),
        aligned_zeros(np.float32, workers, 2, columns),
        aligned_zeros(np.uint8, workers, columns * PANEL if tokens >= TILE else 0),
        aligned_zeros(np.int32, workers, PANEL),
        aligned_zeros(np.int32, workers, TILE * PANEL),
    )
