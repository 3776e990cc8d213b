"""The vector instructions of the packed products and of attention, as named primitives.

A byte holds five digits (trit + 1) as a base-3 fraction q of 256. With q′ = 3q mod 256, the leading digit
is (3q − q′) / 256, and q′ holds the rest. A *word* is four such bytes, whose k-th digits belong to columns
4k to 4k + 3 of a group. A panel has one word for each of its rows in each group, side by side.

Paired columns take one multiplication for two products (Winograd, 1968). With digits d, e and inputs x, y,

    d·x + e·y = (x + e + 128)(y + d) − (x + 128)·y − (e + 128)·d

where the second term is the same for every row, and the third for every token.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from roleq_cli.runtime.kernels.cpu import GROUP, HAS_AVX2, HAS_VNNI, PAIRS_COLUMNS, PANEL, QUERIES, STRIP, TILE
from roleq_cli.ternary.kernels.addresses import element_pointer, prefetch_address

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_BYTES = 64 if HAS_VNNI else 32  # in a register
_PARTS = 4 * PANEL // _BYTES  # registers across a panel
_CODES, _WORDS = ir.VectorType(_I8, _BYTES), ir.VectorType(_I32, _BYTES // 4)
_SUMS = _WORDS if HAS_VNNI else ir.VectorType(_I16, _BYTES // 2)
_FLOATS = ir.VectorType(_F32, STRIP)
_PREFETCH_BYTES = 2048
# A group's five runs of four columns, as they are multiplied.
_TOGETHER = ((0, 1), (2, 3), (4,)) if PAIRS_COLUMNS else ((0,), (1,), (2,), (3,), (4,))


class Registers(types.Type):
    """Vectors that a loop carries from turn to turn."""

    def __init__(self, count: int, of_floats: bool) -> None:
        self.count, self.of_floats = count, of_floats
        super().__init__(f"Registers({count}, {of_floats})")


@register_model(Registers)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Registers) -> None:
        super().__init__(manager, kind, ir.ArrayType(_FLOATS if kind.of_floats else _SUMS, kind.count))


def _constant(vector: Any, value: int) -> Any:
    return vector([value] * vector.count)


def _lanes(builder: Any, vector: Any, chosen: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(chosen))(list(chosen)))


def _splat(builder: Any, scalar: Any, vector: Any) -> Any:
    return _lanes(builder, builder.insert_element(vector(None), scalar, _I32(0)), [0] * vector.count)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _at(builder: Any, pointer: Any, kind: Any, index: int) -> Any:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_I32(index)])


def _load(builder: Any, pointer: Any, kind: Any, index: int = 0) -> Any:
    return builder.load(_at(builder, pointer, kind, index), align=1)


def _pair_sums(builder: Any, vector: Any) -> Any:
    return builder.add(*(_lanes(builder, vector, range(start, vector.type.count, 2)) for start in (0, 1)))


def _add_products(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Adds each four neighbouring products to 32 bits with VNNI, and otherwise each two to 16 bits."""
    if HAS_VNNI:
        operands = (builder.bitcast(vector, _WORDS) for vector in (unsigned, signed))
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", _SUMS, sums, *operands)
    if HAS_AVX2:
        return builder.add(sums, _call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SUMS, unsigned, signed))
    wide = ir.VectorType(_I16, _BYTES)
    return builder.add(sums, _pair_sums(builder, builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))))


def _tripled(builder: Any, codes: Any) -> Any:
    """Without the empty assembly, LLVM would merge these into a byte multiplication, which x86 lacks."""
    doubled = builder.add(codes, codes)
    if HAS_AVX2:
        doubled = builder.asm(ir.FunctionType(_CODES, [_CODES]), "", "=v,0", [doubled], False)
    return builder.add(doubled, codes)


def _digits(builder: Any, codes: Any) -> list[Any]:
    """The five digits. Bytes are compared as signed, and moving them by 128 commutes with tripling."""
    moved, digits = builder.xor(codes, _constant(_CODES, -128)), []
    for _ in range(5):
        low, high = (
            builder.zext(builder.icmp_signed(">", moved, _constant(_CODES, edge - 128)), _CODES) for edge in (85, 170)
        )
        digits.append(builder.add(low, high))
        moved = _tripled(builder, moved)
    return digits


def _four_inputs(builder: Any, pointer: Any, index: int = 0) -> Any:
    return builder.bitcast(_splat(builder, _load(builder, pointer, _I32, index), _WORDS), _CODES)


def _totals(builder: Any, sums: Any) -> Any:
    if HAS_VNNI:
        return sums
    if HAS_AVX2:
        return _call(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, sums, _constant(_SUMS, 1))
    return _pair_sums(builder, builder.sext(sums, ir.VectorType(_I32, _SUMS.count)))


def _add_to_memory(builder: Any, pointer: Any, vectors: list[Any]) -> None:
    for index, vector in enumerate(vectors):
        builder.store(
            builder.add(_load(builder, pointer, _WORDS, index), vector), _at(builder, pointer, _WORDS, index), align=1
        )


def _zeros(count: int, of_floats: bool) -> Any:
    kind = Registers(count, of_floats)
    return intrinsic(lambda _: (kind(), lambda context, *rest: context.get_value_type(kind)(None)))


no_packed_sums = _zeros(2 * _PARTS, False)
no_row_sums = _zeros(_PARTS, False)
no_tile_sums = _zeros(TILE * _PARTS, False)
no_strip = _zeros(1, True)
no_strips = _zeros(QUERIES, True)


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of array[index], which may lie past the end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        prefetch_address(builder, element_pointer(context, builder, array, arguments[0], [arguments[1]]))

    return types.void(array, types.intp), generate


@intrinsic
def add_packed(typing_context: Any, sums: Any, codes: Any, offset: Any, inputs: Any, column: Any) -> Any:
    """Add the products of a panel's group at codes[offset] with one token's 20 inputs from inputs[column]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, values = (
            element_pointer(context, builder, kind, arguments[i], [arguments[i + 1]])
            for kind, i in ((codes, 1), (inputs, 3))
        )
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        for line in range(0, 4 * PANEL, 64):
            prefetch_address(builder, _at(builder, words, _I8, _PREFETCH_BYTES + line))
        fours = [_four_inputs(builder, values, k) for k in range(5)]
        for part in range(_PARTS):
            fraction = _load(builder, words, _CODES, part)
            if HAS_VNNI:  # Σ q·x and Σ q′·x apart, with no digit ever made
                for four in fours:
                    vectors[part] = _add_products(builder, vectors[part], fraction, four)
                    fraction = _tripled(builder, fraction)
                    vectors[_PARTS + part] = _add_products(builder, vectors[_PARTS + part], fraction, four)
            else:
                for digit, four in zip(_digits(builder, fraction), fours, strict=True):
                    vectors[part] = _add_products(builder, vectors[part], digit, four)
        return cgutils.pack_array(builder, vectors)

    return sums(sums, codes, types.intp, inputs, types.intp), generate


@intrinsic
def flush_packed(typing_context: Any, sums: Any, totals: Any) -> Any:
    """Add what `add_packed` has gathered to the first PANEL totals."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        rows = [
            builder.ashr(builder.sub(builder.mul(first, _constant(_WORDS, 3)), second), _constant(_WORDS, 8))
            if HAS_VNNI
            else _totals(builder, first)
            for first, second in zip(vectors[:_PARTS], vectors[_PARTS:], strict=True)
        ]
        _add_to_memory(builder, context.make_array(totals)(context, builder, arguments[1]).data, rows)

    return types.void(sums, totals), generate


@intrinsic
def decode_group(typing_context: Any, sums: Any, codes: Any, digits: Any, group: Any) -> Any:
    """Write a group of a panel's codes as digits [5, PANEL, 4], and add each row's (e + 128)·d to the sums."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, at = cgutils.unpack_tuple(builder, arguments[0]), arguments[3]
        words, target = (
            element_pointer(context, builder, kind, arguments[i], [builder.mul(at, at.type(size * PANEL))])
            for kind, i, size in ((codes, 1, 4), (digits, 2, GROUP))
        )
        for part in range(_PARTS):
            own = _digits(builder, _load(builder, words, _CODES, part))
            for d, e in (pair for pair in _TOGETHER if len(pair) == 2):
                own[e] = builder.xor(own[e], _constant(_CODES, -128))
                vectors[part] = _add_products(builder, vectors[part], own[e], own[d])
            for k, digit in enumerate(own):
                builder.store(digit, _at(builder, target, _CODES, k * _PARTS + part), align=1)
        return cgutils.pack_array(builder, vectors)

    return sums(sums, codes, digits, types.intp), generate


@intrinsic
def add_tile(typing_context: Any, sums: Any, digits: Any, inputs: Any, column: Any) -> Any:
    """Add the products of a decoded panel's group from `column` with the same columns of TILE rows of inputs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, at = cgutils.unpack_tuple(builder, arguments[0]), arguments[3]
        start = element_pointer(context, builder, digits, arguments[1], [builder.mul(at, at.type(PANEL))])
        for runs in _TOGETHER:
            parts = [[_load(builder, start, _CODES, k * _PARTS + part) for k in runs] for part in range(_PARTS)]
            for token in range(TILE):
                values = element_pointer(context, builder, inputs, arguments[2], [at.type(token), at])
                fours = [_four_inputs(builder, values, k) for k in runs]
                for index, part in enumerate(parts, token * _PARTS):
                    factors = map(builder.add, fours, part[::-1], strict=True) if len(runs) == 2 else (*part, *fours)
                    vectors[index] = _add_products(builder, vectors[index], *factors)
        return cgutils.pack_array(builder, vectors)

    return sums(sums, digits, inputs, types.intp), generate


@intrinsic
def flush_rows(typing_context: Any, sums: Any, totals: Any) -> Any:
    """Add what `decode_group` or `add_tile` has gathered to PANEL or TILE × PANEL totals."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = [_totals(builder, vector) for vector in cgutils.unpack_tuple(builder, arguments[0])]
        _add_to_memory(builder, context.make_array(totals)(context, builder, arguments[1]).data, rows)

    return types.void(sums, totals), generate


@intrinsic
def add_weighted(typing_context: Any, strips: Any, weights: Any, rows: Any, index: Any) -> Any:
    """strips[q] += weights[q, index] × rows[index], for rows of STRIP integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, at = cgutils.unpack_tuple(builder, arguments[0]), arguments[3]
        start = element_pointer(context, builder, rows, arguments[2], [at, at.type(0)])
        for line in range(0, STRIP * rows.dtype.bitwidth // 8, 64):
            prefetch_address(builder, _at(builder, start, _I8, _PREFETCH_BYTES + line))
        row = builder.sitofp(_load(builder, start, ir.VectorType(context.get_value_type(rows.dtype), STRIP)), _FLOATS)
        for query, vector in enumerate(vectors):
            weight = builder.load(element_pointer(context, builder, weights, arguments[1], [at.type(query), at]))
            vectors[query] = _call(
                builder, f"llvm.fmuladd.v{STRIP}f32", _FLOATS, _splat(builder, weight, _FLOATS), row, vector
            )
        return cgutils.pack_array(builder, vectors)

    return strips(strips, weights, rows, types.intp), generate


@intrinsic
def store_strips(typing_context: Any, strips: Any, out: Any, column: Any) -> Any:
    """out[q, column : column + STRIP] = strips[q]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for query, vector in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
            pointer = element_pointer(context, builder, out, arguments[1], [arguments[2].type(query), arguments[2]])
            builder.store(vector, _at(builder, pointer, _FLOATS, 0), align=1)

    return types.void(strips, out, types.intp), generate
