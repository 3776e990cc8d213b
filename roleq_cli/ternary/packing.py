"""Five trits to a byte, for NumPy arrays and for torch tensors on any device."""

import math
import sys
from types import ModuleType
from typing import Any

import numpy as np

from roleq_cli.errors import RoleqError
from roleq_cli.ternary.bits import LARGEST_BYTE, TRITS_PER_BYTE, payload_bytes

Array = Any  # a NumPy array or a torch tensor; naming the latter would import torch

TRITS_OF_BYTE = (np.arange(LARGEST_BYTE + 1)[:, None] // 3 ** np.arange(TRITS_PER_BYTE) % 3 - 1).astype(np.int8)


def library_of(array: Array) -> ModuleType:
    """torch for a tensor, else NumPy. Whoever holds a tensor has imported torch already."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else np


def pack_trits(trits: Array) -> Array:
    """Flat bytes Σ (trit + 1) · 3^k over k = 0..4, in row-major order, padded with zero trits."""
    library = library_of(trits)
    flat = library.asarray(trits).reshape(-1)
    if not ((flat == 0) | (abs(flat) == 1)).all():
        raise RoleqError("a trit must be -1, 0 or 1.")
    digits = library.ones(payload_bytes(len(flat)) * TRITS_PER_BYTE, dtype=library.uint8, device=flat.device)
    digits[: len(flat)] = flat + 1
    return sum(digits[k::TRITS_PER_BYTE] * 3**k for k in range(TRITS_PER_BYTE))


def unpack_trits(payload: Array, shape: tuple[int, ...]) -> Array:
    """The int8 trits of this shape that `pack_trits` made `payload` from."""
    library, count = library_of(payload), math.prod(shape)
    if getattr(payload, "dtype", None) != library.uint8 or tuple(payload.shape) != (payload_bytes(count),):
        raise RoleqError(f"{count} trits take a flat uint8 array of {payload_bytes(count)} bytes.")
    if count and payload.max() > LARGEST_BYTE:
        raise RoleqError(f"a byte above {LARGEST_BYTE} holds no trits.")
    table = library.asarray(TRITS_OF_BYTE, device=payload.device)
    return table[library.asarray(payload, dtype=library.int32)].reshape(-1)[:count].reshape(shape)


def trit_range(payload: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Trits `start` to `stop` of a sound payload."""
    first, skipped = divmod(start, TRITS_PER_BYTE)
    trits = TRITS_OF_BYTE.take(payload[first : payload_bytes(stop)], axis=0)
    return trits.reshape(-1)[skipped : skipped + stop - start]


def trits_at(payload: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The trits at any positions of a sound payload."""
    byte, place = np.divmod(positions, TRITS_PER_BYTE)
    return TRITS_OF_BYTE[payload[byte], place]
