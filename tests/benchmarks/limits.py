"""This machine's limits of memory and of 8-bit arithmetic, and how near the two product kernels come."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from roleq_cli.runtime.kernels.cpu import GROUP, PANEL, PATH, TILE
from roleq_cli.runtime.kernels.product import packed_totals, tile_totals
from roleq_cli.ternary.kernels.arrays import aligned_zeros

THREADS = 2
GROUPS = 103  # of a row of 2,048
SHARE_BYTES = 200_000_000


@numba.njit(nogil=True)
def _read(words):
    total = 0
    for index in range(len(words)):
        total += words[index]
    return total


@numba.njit(nogil=True)
def _one_token(codes, inputs):
    totals, panel_bytes = np.zeros(PANEL, np.int32), 4 * PANEL * GROUPS
    for start in range(0, len(codes) - panel_bytes, panel_bytes):
        packed_totals(codes[start:], GROUPS, inputs[0], totals)


@numba.njit(nogil=True)
def _many_tokens(digits, groups, inputs, repeats, stride):
    totals = np.zeros(TILE * PANEL, np.int32)
    for repeat in range(repeats):
        tile_totals(digits, groups, inputs[repeat % 20 * stride :], totals)


def kernel_shares():
    """The arithmetic limit is the multiply-add loop's best rate, from the first- or the second-level cache."""
    codes = aligned_zeros(np.uint8, THREADS, SHARE_BYTES)
    codes[:] = 77
    inputs = aligned_zeros(np.int8, 20 * TILE, 2112)
    with ThreadPoolExecutor(THREADS) as pool:

        def rate(amount, work):
            return THREADS * amount / 1e9 / min(timeit.repeat(lambda: list(pool.map(work, codes)), number=1, repeat=20))

        def products(groups, stride):
            repeats = 400_000 // groups
            return rate(
                repeats * groups * GROUP * PANEL * TILE, lambda own: _many_tokens(own, groups, inputs, repeats, stride)
            )

        memory, one = (
            rate(SHARE_BYTES, lambda own: _read(own.view(np.int64))),
            rate(SHARE_BYTES, lambda own: _one_token(own, inputs)),
        )
        many = products(GROUPS, TILE)
        arithmetic = max(products(16, 0), many)
    return {
        "path": PATH,
        "memory GB/s": memory,
        "one-token kernel, share of memory": one / memory,
        "arithmetic G products/s": arithmetic,
        "many-token kernel, share of arithmetic": many / arithmetic,
    }
