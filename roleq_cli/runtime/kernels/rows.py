"""Arithmetic on one token's vector, in loops that run in vector lanes."""

from typing import Any

import numpy as np

from roleq_cli.ternary.kernels.compiling import bare_kernel
from roleq_cli.ternary.kernels.scalars import as_float

f32 = np.float32


@bare_kernel
def largest_magnitude(values: np.ndarray) -> float:
    """At least a tiny number, so that it can be divided by. NaN if any value is."""
    bits, largest = values.view(np.uint32), np.uint32(1 << 27)
    for i in range(len(bits)):  # a maximum of integers runs in vector lanes, and one of floats does not
        largest = max(largest, np.uint32(bits[i] & np.uint32(0x7FFFFFFF)))
    return as_float(largest)


@bare_kernel
def mean_square(values: np.ndarray) -> np.float32:
    total = f32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total / f32(len(values))


@bare_kernel
def rms_norm(values: np.ndarray, gains: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    factor = f32(1 / np.sqrt(mean_square(values) + epsilon))
    for i in range(len(values)):
        out[i] = values[i] * factor * gains[i]


@bare_kernel
def copy(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(values)):
        out[i] = values[i]


@bare_kernel
def add(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] += values[i]


@bare_kernel
def exponential(value: float) -> float:
    """e^value to about 1e-6, as 2^whole times a short series; the C library's is not vectorised."""
    clipped: Any = min(max(value, f32(-80)), f32(80))
    whole = np.rint(clipped * f32(1.442695041))
    rest = clipped - whole * f32(0.693147181)
    series = f32(1 / 24) + rest * (f32(1 / 120) + rest * f32(1 / 720))
    series = f32(1) + rest * (f32(1) + rest * (f32(1 / 2) + rest * (f32(1 / 6) + rest * series)))
    return series * as_float(np.uint32((np.int32(whole) + 127) << 23))


@bare_kernel
def gated(gates: np.ndarray, ups: np.ndarray, out: np.ndarray) -> None:
    """out = SiLU(gates) · ups."""
    for i in range(len(out)):
        out[i] = gates[i] * ups[i] / (f32(1) + exponential(-gates[i]))


@bare_kernel
def _butterflies(values: np.ndarray, out: np.ndarray) -> None:
    half = len(values) // 2
    differences = out[half:]
    for i in range(half):
        out[i] = (values[2 * i] + values[2 * i + 1]) * f32(0.5**0.5)
    for i in range(half):
        differences[i] = (values[2 * i] - values[2 * i + 1]) * f32(0.5**0.5)


@bare_kernel
def hadamard_in_place(values: np.ndarray, block: int, spare: np.ndarray) -> None:
    """The block Hadamard, in stages that all have the same shape."""
    for start in range(0, len(values), block):
        own, other, size = values[start : start + block], spare[:block], 1
        while size < block:
            _butterflies(own, other)
            if 2 * size < block:
                _butterflies(other, own)
            else:
                copy(other, own)
            size *= 4


@bare_kernel
def round_to_steps(values: np.ndarray, step: float, out: np.ndarray) -> None:
    inverse = min(f32(1) / step, f32(3e38))  # without the bound, LLVM divides in the loop
    for i in range(len(values)):
        out[i] = np.int32(np.rint(values[i] * inverse))
