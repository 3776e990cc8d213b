"""The number and the sum of the magnitudes at or above a threshold: the fit's inner loop."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from roleq_cli.ternary.kernels.compiling import kernel, summing_kernel

LANES = 64  # magnitudes are padded with zeros to a multiple of this, so that loops have no remainder
INTEGER_BITS = 21
# Every integer magnitude carries this bit, so one addition gathers both the sum, below it, and the count.
MARK = 1 << 26
_CHUNK = LANES * (MARK >> INTEGER_BITS)  # so many leave each lane's sum below the mark


@intrinsic
def _tally_chunk(typing_context: Any, marked: Any, below: Any) -> Any:
    """The count and the sum of the magnitudes above `below`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, word = context.make_array(marked)(context, builder, arguments[0]), ir.IntType(32)
        vector = ir.VectorType(word, LANES)
        edge = builder.shuffle_vector(
            builder.insert_element(vector(None), arguments[1], word(0)), vector(None), vector(None)
        )
        sums, vectors = (
            cgutils.alloca_once_value(builder, vector(None)),
            builder.bitcast(array.data, vector.as_pointer()),
        )
        with cgutils.for_range(builder, builder.udiv(array.nitems, array.nitems.type(LANES))) as loop:
            values, before = builder.load(builder.gep(vectors, [loop.index]), align=4), builder.load(sums)
            builder.store(
                builder.select(builder.icmp_signed(">", values, edge), builder.add(before, values), before), sums
            )
        total = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(word, [vector]), f"llvm.vector.reduce.add.v{LANES}i32"
        )
        counts = builder.lshr(builder.load(sums), vector([MARK.bit_length() - 1] * LANES))
        totals = builder.and_(builder.load(sums), vector([MARK - 1] * LANES))
        return cgutils.pack_array(builder, [builder.call(total, [counts]), builder.call(total, [totals])])

    return types.UniTuple(types.uint32, 2)(marked, types.uint32), generate


@kernel
def _tally_integers(marked: np.ndarray, threshold: float) -> tuple[float, float]:
    below, count, total = np.uint32(MARK - 1 + int(np.ceil(threshold))), 0.0, 0.0
    for start in range(0, len(marked), _CHUNK):
        chunk_count, chunk_total = _tally_chunk(marked[start : start + _CHUNK], below)
        count += chunk_count
        total += chunk_total
    return count, total


@summing_kernel
def _tally_floats(magnitudes: np.ndarray, threshold: float) -> tuple[float, float]:
    count = total = 0.0
    for i in range(len(magnitudes)):
        inside = np.float64(magnitudes[i] >= threshold)
        count += inside
        total += inside * magnitudes[i]
    return count, total


def tally(magnitudes: np.ndarray, threshold: float) -> tuple[float, float]:
    raise NotImplementedError("only kernels call this")


@overload(tally)
def _choose_tally(magnitudes, threshold):  # type: ignore[no-untyped-def]  # numba compares annotations
    counter: Any = _tally_integers if magnitudes.dtype.bitwidth == 32 else _tally_floats
    return lambda magnitudes, threshold: counter(magnitudes, threshold)
