"""The block Hadamard: Sylvester's matrix over √size, repeated along the diagonal. It is its own inverse."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from roleq_cli.ternary.packing import Array, library_of

LARGEST_BLOCK = 1024
_LARGEST_FACTOR = 64


def block_size(width: int) -> int:
    """The largest power of two that divides `width`, up to 1,024."""
    return min(width & -width, LARGEST_BLOCK)


@cache
def sylvester(size: int) -> np.ndarray:
    """H[i, j] = (−1)^popcount(i & j) / √size."""
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5


@cache
def _factor(library: ModuleType, size: int, dtype: Any, device: Any) -> Array:
    """Kept, since a copy to a GPU waits for all that is queued there."""
    if library is np:
        return sylvester(size).astype(dtype)
    with library.inference_mode(False):  # or no later backward pass could use it
        return library.tensor(sylvester(size), dtype=dtype, device=device)


def hadamard(values: Array, block: int) -> Array:
    """`values` times the block Hadamard, along the last axis."""

    def factor(size: int) -> Array:
        return _factor(library_of(values), size, values.dtype, values.device)

    # H(ab) is the Kronecker product of H(a) and H(b), so two small products do for a large one.
    inner = min(block, _LARGEST_FACTOR)
    mixed = values.reshape(-1, inner) @ factor(inner)
    if block > inner:
        mixed = factor(block // inner) @ mixed.reshape(-1, block // inner, inner)
    return mixed.reshape(values.shape)
