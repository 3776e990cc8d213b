"""From weights to packed trits and back, in the stored order."""

import numpy as np

from roleq_cli.ternary.kernels.compiling import kernel

_RUN = 5 * 2048  # weights handled at a time; their digits stay in the first-level cache


@kernel
def _choose_levels(
    keys: np.ndarray, cutoffs: np.ndarray, patterns: np.ndarray, by_column: bool, unit: int, out: np.ndarray
) -> None:
    """The signed pattern of each key of a piece of a row, whose first key belongs to `unit`."""
    key, byte = keys.dtype.type, np.uint8
    unsigned = key((1 << (8 * keys.itemsize - 1)) - 1)
    for i in range(len(keys)):
        out[i] = 0
    for level in range(len(cutoffs)):
        if by_column:
            each_cutoff, each_pattern = cutoffs[level, unit:], patterns[level, unit:]
            for i in range(len(keys)):
                pattern, lower = each_pattern[i], out[i]
                out[i] = pattern if key(keys[i] & unsigned) >= each_cutoff[i] else lower
        else:
            cutoff, pattern = cutoffs[level, unit], patterns[level, unit]
            for i in range(len(keys)):
                lower = out[i]
                out[i] = pattern if key(keys[i] & unsigned) >= cutoff else lower
    for i in range(len(keys)):
        chosen = out[i]
        negated = byte(byte((chosen & byte(0x55)) << byte(1)) | byte((chosen >> byte(1)) & byte(0x55)))
        out[i] = negated if keys[i] > unsigned else chosen


@kernel
def _pack_plane(chosen: np.ndarray, plane: int, digits: np.ndarray, out: np.ndarray) -> None:
    byte = np.uint8
    plus, minus = byte(1 << (2 * plane)), byte(2 << (2 * plane))
    for i in range(5 * len(out)):
        digits[i] = byte(2) if byte(chosen[i] & plus) else byte(0) if byte(chosen[i] & minus) else byte(1)
    for i in range(len(out)):
        out[i] = (
            digits[5 * i]
            + byte(3) * digits[5 * i + 1]
            + byte(9) * digits[5 * i + 2]
            + byte(27) * digits[5 * i + 3]
            + byte(81) * digits[5 * i + 4]
        )


@kernel
def encode(
    keys: np.ndarray,
    by_column: bool,
    start: int,
    stop: int,
    cutoffs: np.ndarray,
    patterns: np.ndarray,
    payloads: np.ndarray,
) -> None:
    """Fill bytes `start` to `stop` of each plane: a weight takes the last level whose cutoff it reaches."""
    chosen, digits = np.empty(_RUN, np.uint8), np.empty(_RUN, np.uint8)
    for first in range(5 * start, 5 * stop, _RUN):
        last, at = min(first + _RUN, 5 * stop), first
        while at < min(last, keys.size):
            row, column = divmod(at, keys.shape[1])
            piece = keys[row][column : column + last - at]
            _choose_levels(piece, cutoffs, patterns, by_column, column if by_column else row, chosen[at - first :])
            at += len(piece)
        chosen[at - first : last - first] = 0
        for plane in range(len(payloads)):
            _pack_plane(chosen, plane, digits, payloads[plane][first // 5 : last // 5])


@kernel
def unpack_digits(payload: np.ndarray, digits: np.ndarray) -> None:
    for i in range(len(payload)):
        rest = payload[i]
        for place in range(5):
            third = np.uint8(rest // np.uint8(3))
            digits[5 * i + place] = rest - np.uint8(3) * third
            rest = third


@kernel
def decode(payload: np.ndarray, scale_keys: np.ndarray, by_column: bool, first_row: int, out: np.ndarray) -> None:
    """Fill `out` with the keys of trit × scale, for the rows from `first_row`."""
    key, columns = out.dtype.type, out.shape[1]
    sign, zero = key(1 << (8 * out.itemsize - 1)), key(0)
    buffer = np.empty(columns + 10, np.uint8)
    for row in range(len(out)):
        start, weights = (first_row + row) * columns, out[row]
        unpack_digits(payload[start // 5 : (start + columns + 4) // 5], buffer)
        digits = buffer[start % 5 :]
        if by_column:
            for i in range(columns):
                scale = scale_keys[i]
                weights[i] = zero if digits[i] == 1 else scale if digits[i] == 2 else key(scale ^ sign)
        else:
            scale = scale_keys[first_row + row]
            for i in range(columns):
                weights[i] = zero if digits[i] == 1 else scale if digits[i] == 2 else key(scale ^ sign)
