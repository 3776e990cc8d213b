"""Triton kernels for the exact fit of one plane, and for packing its trits.

The best unit keeps the weights above θ, where θ = f(θ) and f(t) is half the mean of the magnitudes above t.
f never falls, so a bound on θ gives a closer one. Two bounds close in, and pass over no set that could be the best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from roleq_cli.ternary.bits import payload_bytes

_WEIGHTS_PER_WARP = 1024
_BYTES_AT_ONCE = 512


@triton.jit
def _better(sizes: tl.tensor, kept: tl.tensor, best_sum: tl.tensor, best_count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The sum and count of the better set, which of two equal ones is the smaller, and half of this one's mean."""
    total, count = tl.sum(tl.where(kept, sizes, 0.0)), tl.sum(kept.to(tl.int32))
    worth, best = total * total / count, best_sum * best_sum / best_count
    wins = (worth > best) | ((worth == best) & (count < best_count))
    return tl.where(wins, total, best_sum), tl.where(wins, count, best_count), total / count * 0.5


@triton.jit
def _best_mean(units: tl.tensor, means: tl.tensor, length: int, padded: tl.constexpr) -> None:
    unit, place = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    narrow = tl.abs(tl.load(units + unit * length + place, place < length, 0).to(tl.float32))
    sizes, largest = narrow.to(tl.float64), tl.max(narrow)
    low, high = tl.zeros((), tl.float64), largest.to(tl.float64) / 2
    best_sum, best_count = tl.sum(sizes), tl.full((), padded, tl.int32)
    # A sum that is not finite is left as the mean, for the caller to refuse.
    while (low < high) & (best_sum < float("inf")):
        above, within = sizes > low, sizes >= high
        best_sum, best_count, from_below = _better(sizes, above, best_sum, best_count)
        best_sum, best_count, from_above = _better(sizes, within, best_sum, best_count)
        low = tl.maximum(from_below, tl.min(tl.where(above, narrow, largest)).to(tl.float64))
        high = tl.minimum(from_above, tl.max(tl.where(within, 0.0, narrow)).to(tl.float64))
    tl.store(means + unit, best_sum / best_count)


@triton.jit
def _pack(
    weights: tl.tensor,
    means: tl.tensor,
    payload: tl.tensor,
    count: int,
    columns: tl.constexpr,
    by_row: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    byte = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)
    packed = tl.zeros((at_once,), tl.int32)
    for digit in tl.static_range(5):
        place = 5 * byte + 4 - digit
        weight = tl.load(weights + place, place < count, 0).to(tl.float32).to(tl.float64)
        cutoff = tl.load(means + (place // columns if by_row else place % columns), place < count, 0) * 0.5
        packed = 3 * packed + 1 + (weight > cutoff).to(tl.int32) - (weight < -cutoff).to(tl.int32)
    tl.store(payload + byte, packed.to(tl.uint8), 5 * byte < count)


def fit_and_pack(weights: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    """The payload and each unit's float64 mean, for weights of at most 32 bits and units that fit in registers."""
    weights = weights.contiguous()
    units = weights if by_row else weights.T.contiguous()
    means = weights.new_empty(len(units), dtype=torch.float64)
    payload = weights.new_empty(payload_bytes(weights.numel()), dtype=torch.uint8)
    padded = triton.next_power_of_2(units.shape[1])
    with torch.cuda.device_of(weights):
        _best_mean[len(units),](units, means, units.shape[1], padded, num_warps=max(padded // _WEIGHTS_PER_WARP, 1))
        kernel = _pack[triton.cdiv(len(payload), _BYTES_AT_ONCE),]
        kernel(weights, means, payload, weights.numel(), weights.shape[1], by_row, _BYTES_AT_ONCE)
    return payload, means
