"""From the file's order of trits to the kernels' panels, and reading a row back."""

import numpy as np

from roleq_cli.runtime.kernels.cpu import GROUP, PANEL
from roleq_cli.runtime.kernels.store import AFTER, CODES, GROUPS, OUTPUTS, ROWS, Store
from roleq_cli.ternary.kernels.coding import unpack_digits
from roleq_cli.ternary.kernels.compiling import bare_kernel, kernel


@kernel
def add_plane(
    payload: np.ndarray, rows: int, columns: int, first_row: int, first_column: int, words: np.ndarray
) -> None:
    """Add a plane's digits into words [panels, groups, PANEL], as base-3 numbers with the first digit highest."""
    lead, first_group = first_column % GROUP, first_column // GROUP
    groups, word = (lead + columns + GROUP - 1) // GROUP, np.uint32
    digits, line = np.zeros(8 + groups * GROUP + 12, np.uint8), np.empty(groups, word)
    fours = digits[8 : 8 + groups * GROUP].view(word)
    for row in range(rows):
        start = row * columns
        unpack_digits(payload[start // 5 : (start + columns + 4) // 5], digits[8 + lead - start % 5 :])
        digits[: 8 + lead] = 0
        digits[8 + lead + columns :] = 0
        for g in range(groups):
            line[g] = (
                81 * fours[5 * g]
                + 27 * fours[5 * g + 1]
                + 9 * fours[5 * g + 2]
                + 3 * fours[5 * g + 3]
                + fours[5 * g + 4]
            )
        panel, lane = words[(first_row + row) // PANEL][first_group:], np.uint64((first_row + row) % PANEL)
        for g in range(groups):
            panel[g, lane] += line[g]


@kernel
def to_fractions(codes: np.ndarray) -> None:
    """Each base-3 number v becomes ⌈256 v / 243⌉."""
    for i in range(len(codes)):
        codes[i] += np.uint16(np.uint16(13 * codes[i] + 242) // np.uint16(243))


@bare_kernel
def read_row(store: Store, matrix: int, row: int, out: np.ndarray) -> None:
    """One row of a matrix whose units are rows, and whose planes all cover every row."""
    entry = store.table[matrix]
    for column in range(len(out)):
        out[column] = 0
    for wide_row in range(row, entry[ROWS], entry[OUTPUTS]):
        first = entry[CODES] + 4 * (wide_row // PANEL * entry[GROUPS] * PANEL + wide_row % PANEL)
        scale = store.floats[entry[AFTER] + wide_row]
        for group in range(entry[GROUPS]):
            for byte in range(4):
                fraction = np.int64(store.codes[first + 4 * PANEL * group + byte])
                for column in range(GROUP * group + byte, min(GROUP * (group + 1), len(out)), 4):
                    out[column] += scale * np.float32((3 * fraction >> 8) - 1)
                    fraction = 3 * fraction & 255


@kernel
def read_rows(store: Store, rows: np.ndarray, out: np.ndarray) -> None:
    for index, row in enumerate(rows):
        read_row(store, 0, row, out[index])
