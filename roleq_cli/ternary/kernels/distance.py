"""The squared distance between two arrays of keys, each of any float type."""

from typing import Any

import numpy as np
from numba.extending import overload

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.compiling import kernel, summing_kernel
from roleq_cli.ternary.kernels.scalars import as_float, widened

_RUN = 1024


@kernel
def _widen_halves(keys: np.ndarray, layout: FloatLayout, factor: float, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = widened(keys[i], layout) * factor


@kernel
def _widen_floats(keys: np.ndarray, layout: FloatLayout, factor: float, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = as_float(keys[i]) * factor


def _widen(keys: np.ndarray, layout: FloatLayout, factor: float, out: np.ndarray) -> None:
    raise NotImplementedError("only kernels call this")


@overload(_widen)
def _choose_widener(keys, layout, factor, out):  # type: ignore[no-untyped-def]  # numba compares annotations
    widener: Any = _widen_halves if keys.dtype.bitwidth == 16 else _widen_floats
    return lambda keys, layout, factor, out: widener(keys, layout, factor, out)


@summing_kernel
def squared_distance(
    left: np.ndarray, left_layout: FloatLayout, right: np.ndarray, right_layout: FloatLayout, factor: float
) -> float:
    """‖factor · (left − right)‖² of two flat arrays of finite values."""
    ours, theirs, total = np.empty(_RUN), np.empty(_RUN), 0.0
    for start in range(0, len(left), _RUN):
        _widen(left[start : start + _RUN], left_layout, factor, ours)
        _widen(right[start : start + _RUN], right_layout, factor, theirs)
        for i in range(min(_RUN, len(left) - start)):
            total += (ours[i] - theirs[i]) ** 2
    return total
