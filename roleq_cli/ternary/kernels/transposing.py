"""Transposing a square of keys in vector registers, which LLVM does not find by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from roleq_cli.ternary.kernels.addresses import element_pointer, prefetch_address

SIDE = 8
_ROWS_AHEAD = 4 * SIDE


@intrinsic
def transpose_square(typing_context: Any, source: Any, row: Any, column: Any, target: Any, place: Any) -> Any:
    """target[place + j, row + i] = source[row + i, column + j] for i and j below SIDE."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        keys, first_row, first_column, tile, first_place = arguments
        vector, lanes = ir.VectorType(context.get_value_type(source.dtype), SIDE), ir.VectorType(ir.IntType(32), SIDE)

        def line(kind: Any, array: Any, index: Any, offset: int, start: Any) -> Any:
            pointer = element_pointer(context, builder, kind, array, [builder.add(index, index.type(offset)), start])
            return builder.bitcast(pointer, vector.as_pointer())

        lines = [builder.load(line(source, keys, first_row, i, first_column), align=1) for i in range(SIDE)]
        for i in range(SIDE):  # rows lie too far apart for the processor to foresee them
            prefetch_address(builder, line(source, keys, first_row, _ROWS_AHEAD + i, first_column))
        half = SIDE // 2
        for _ in range(SIDE.bit_length() - 1):  # interleaving the two halves so many times transposes
            lines = [
                builder.shuffle_vector(
                    lines[i], lines[i + half], lanes([start + k // 2 + k % 2 * SIDE for k in range(SIDE)])
                )
                for i in range(half)
                for start in (0, half)
            ]
        for j, values in enumerate(lines):
            builder.store(values, line(target, tile, first_place, j, first_row), align=1)

    return types.void(source, types.intp, types.intp, target, types.intp), generate
