"""This machine's limits of memory and of 8-bit arithmetic, and how near the two product kernels come."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from roleq_cli.runtime.kernels import primitives
from roleq_cli.runtime.kernels.cpu import GROUP, PANEL, PATH, TILE
from roleq_cli.runtime.kernels.product import packed_totals, tile_totals
from roleq_cli.ternary.kernels.addresses import element_pointer
from roleq_cli.ternary.kernels.arrays import aligned_zeros

THREADS = 2
GROUPS = 103  # of a row of 2,048
REPEATS = 4000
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
def _many_tokens(digits, inputs):
    totals, starts = np.zeros(TILE * PANEL, np.int32), np.zeros(PANEL, np.int32)
    for repeat in range(REPEATS):
        tile_totals(digits, GROUPS, starts, inputs[repeat % 20 * TILE :], totals)


@intrinsic
def _multiply_add(typing_context, sums, operands, index):
    """One multiply-add instruction into each register, with next to no loads."""

    def generate(context, builder, signature, arguments):
        at = element_pointer(context, builder, operands, arguments[1], [arguments[2]])
        vectors, shared = cgutils.unpack_tuple(builder, arguments[0]), primitives._load(builder, at, primitives._CODES)
        own = [builder.bitcast(vector, primitives._CODES) for vector in vectors]  # so that none can be left out
        pairs = zip(vectors, own, strict=True)
        return cgutils.pack_array(builder, [primitives._add_products(builder, v, shared, w) for v, w in pairs])

    return sums(sums, operands, numba.intp), generate


@numba.njit(nogil=True)
def _bare_products(operands):
    totals = np.zeros(TILE * PANEL, np.int32)
    sums = primitives.add_tile(primitives.no_tile_sums(), operands, operands[: 64 * TILE].reshape(TILE, 64), 0)
    for index in range(REPEATS * GROUPS * GROUP // 4):
        sums = _multiply_add(sums, operands, 64 * (index & 63))
    primitives.flush_rows(sums, totals)
    return totals


def kernel_shares():
    """The arithmetic limit is the rate of bare 8-bit multiply-add instructions. Paired columns can pass it."""
    codes = aligned_zeros(np.uint8, THREADS, SHARE_BYTES)
    codes[:] = 77
    inputs = aligned_zeros(np.int8, 20 * TILE, 2112)
    with ThreadPoolExecutor(THREADS) as pool:

        def rate(amount, work):
            return THREADS * amount / 1e9 / min(timeit.repeat(lambda: list(pool.map(work, codes)), number=1, repeat=20))

        memory, one = (
            rate(SHARE_BYTES, lambda own: _read(own.view(np.int64))),
            rate(SHARE_BYTES, lambda own: _one_token(own, inputs)),
        )
        products = REPEATS * GROUPS * GROUP * PANEL * TILE
        many, arithmetic = rate(products, lambda own: _many_tokens(own, inputs)), rate(products, _bare_products)
    return {
        "path": PATH,
        "memory GB/s": memory,
        "one-token kernel, share of memory": one / memory,
        "arithmetic G products/s": arithmetic,
        "many-token kernel, share of arithmetic": many / arithmetic,
    }
