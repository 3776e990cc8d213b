"""Arrays as kernels like them."""

import math

import numpy as np


def aligned_zeros(dtype: type, *shape: int) -> np.ndarray:
    """Zeros that begin on a cache line, since a vector that straddles two takes twice as long to load."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.__array_interface__["data"][0] % 64 :][:size].view(dtype).reshape(shape)


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. numba would compile each kernel again for a writable array."""
    view = array.view()
    view.flags.writeable = False
    return view
