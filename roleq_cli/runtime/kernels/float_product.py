"""One token's product with a matrix that was kept in floats."""

import numpy as np
from numba import prange

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.compiling import bare_kernel, parallel_kernel
from roleq_cli.ternary.kernels.scalars import as_float, widened


@bare_kernel
def _dot(keys: np.ndarray, layout: FloatLayout, inputs: np.ndarray) -> np.float32:
    total = np.float32(0)
    if keys.itemsize == 2:
        for i in range(len(keys)):
            total += widened(np.uint16(keys[i]), layout) * inputs[i]
    else:
        for i in range(len(keys)):
            total += as_float(np.uint32(keys[i])) * inputs[i]
    return total


@parallel_kernel
def multiply_floats(keys: np.ndarray, layout: tuple, inputs: np.ndarray, out: np.ndarray) -> None:
    """out = W · inputs, straight from the 16- or 32-bit keys of W."""
    mantissa_bits, bias, infinity = layout
    for row in prange(len(keys)):
        out[row] = _dot(keys[row], FloatLayout(mantissa_bits, bias, infinity), inputs)
