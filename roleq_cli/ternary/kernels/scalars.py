"""Bit-level arithmetic on single floats and keys."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.compiling import kernel


def _reinterpret(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(source), generate


@intrinsic
def as_float(typing_context: Any, bits: Any) -> Any:
    """The float32 or float64 with these bits."""
    return _reinterpret(bits, types.float32 if bits.bitwidth == 32 else types.float64)


@intrinsic
def as_bits(typing_context: Any, value: Any) -> Any:
    """A float64's bits, as an int64."""
    return _reinterpret(value, types.int64)


@intrinsic
def shift_left(typing_context: Any, bits: Any, places: Any) -> Any:
    """`<<` within the operands' own width."""
    return bits(bits, bits), lambda context, builder, signature, arguments: builder.shl(*arguments)


@intrinsic
def shift_right(typing_context: Any, bits: Any, places: Any) -> Any:
    """`>>` within the operands' own width."""
    return bits(bits, bits), lambda context, builder, signature, arguments: builder.lshr(*arguments)


@kernel
def widened(key: np.uint16, layout: FloatLayout) -> np.float32:
    """A finite 16-bit key's value, by steps that run in vector lanes."""
    narrow = np.uint32
    sign = narrow(narrow(key & narrow(0x8000)) << narrow(16))
    magnitude = shift_left(narrow(key & narrow(0x7FFF)), narrow(23 - layout.mantissa_bits))
    return as_float(narrow(sign | magnitude)) * as_float(narrow((254 - layout.bias) << 23))


@kernel
def key_of(value: float, exponent: int, layout: FloatLayout, upward: bool) -> int:
    """The key of value · 2^exponent ≥ 0, rounded upward or to nearest. Too large a value gives infinity."""
    if value == 0:
        return 0
    biased = max(math.frexp(value)[1] - 1 + exponent + layout.bias, 1)
    if biased > 2 * layout.bias:
        return layout.infinity
    steps = math.ldexp(value, exponent - biased + layout.bias + layout.mantissa_bits)
    return ((biased - 1) << layout.mantissa_bits) + int(np.ceil(steps) if upward else np.rint(steps))


@kernel
def value_of(key: int, exponent: int, layout: FloatLayout) -> float:
    """A sign-free key's value over 2^exponent."""
    biased = max(key >> layout.mantissa_bits, 1)
    steps = key - ((biased - 1) << layout.mantissa_bits)
    return math.ldexp(float(steps), biased - layout.bias - layout.mantissa_bits - exponent)
