"""llama.cpp's block types. Each encoder takes rows [n, a multiple of 256] and gives their bytes [n, m]."""

import numpy as np
from gguf import GGMLQuantizationType, quants

BLOCK = 256
EMBEDDING_TYPE = GGMLQuantizationType.Q4_0
HEAD_TYPE = GGMLQuantizationType.Q6_K  # errors here go straight into the logits


def _in_base(digits: np.ndarray, base: int) -> np.ndarray:
    """Digits [blocks, ..., place, lane] as numbers [blocks, the rest], with the first place highest."""
    total = digits[..., 0, :].copy()
    for place in range(1, digits.shape[-2]):
        total *= base
        total += digits[..., place, :]
    return total.reshape(len(digits), -1)


def _tq2_payload(digits: np.ndarray) -> np.ndarray:
    return _in_base(digits.reshape(-1, 2, 4, 32)[:, :, ::-1], 4)


def _tq1_payload(digits: np.ndarray) -> np.ndarray:
    """A byte is its five digits as a base-3 fraction of 256, rounded up. The last four bytes hold four each."""
    wide, narrow, last = np.split(digits, (160, 240), axis=1)
    numbers = [_in_base(wide.reshape(-1, 5, 32), 3), _in_base(narrow.reshape(-1, 5, 16), 3)]
    numbers.append(3 * _in_base(last.reshape(-1, 4, 4), 3))
    return ((np.hstack(numbers, dtype=np.uint16) * 256 + 242) // 243).astype(np.uint8)


def encode_ternary(trits: np.ndarray, scales: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    """For int8 trits with a float16 scale for each row. The gguf library takes only floats, which is slow."""
    digits = (trits + 1).view(np.uint8).reshape(-1, BLOCK)
    payload = _tq1_payload(digits) if kind is GGMLQuantizationType.TQ1_0 else _tq2_payload(digits)
    each_block = scales.repeat(trits.shape[1] // BLOCK)[:, None].view(np.uint8)
    return np.hstack((payload, each_block)).reshape(len(trits), -1)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom != 0)


def _encode_q6_k(rows: np.ndarray) -> np.ndarray:
    """Which the gguf library reads but does not write: 16 runs of 16 six-bit levels, with 8-bit scales."""
    runs = rows.reshape(-1, 16, 16)
    steps = np.abs(runs).max(axis=2) / 31
    unit = (steps.max(axis=1, keepdims=True) / 127).astype(np.float16)
    scales = np.ceil(_ratio(steps, unit.astype(np.float32))).clip(max=127)
    inverses = _ratio(np.ones_like(scales), scales * unit)[..., None]
    levels = (np.rint(runs * inverses).clip(-32, 31) + 32).astype(np.uint8)
    low = _in_base((levels & 15).reshape(-1, 2, 2, 64)[:, :, ::-1], 16)
    high = _in_base((levels >> 4).reshape(-1, 2, 4, 32)[:, :, ::-1], 4)
    return np.hstack((low, high, scales.astype(np.uint8), unit.view(np.uint8))).reshape(len(rows), -1)


def encode_floats(rows: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    return _encode_q6_k(rows) if kind is GGMLQuantizationType.Q6_K else quants.quantize(rows, kind)
