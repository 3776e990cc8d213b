"""Attention over a cache of integers: 16 bits for keys, whose channels have outliers, and 8 for values."""

from typing import NamedTuple

import numpy as np

from roleq_cli.runtime.kernels import primitives, rows
from roleq_cli.runtime.kernels.cpu import QUERIES, STRIP
from roleq_cli.runtime.kernels.team import take, taken
from roleq_cli.ternary.kernels.compiling import bare_kernel
from roleq_cli.ternary.kernels.scalars import as_float

f32 = np.float32


class Cache(NamedTuple):
    """The first axis runs over the blocks' key-value heads. Each vector has a step of its own."""

    keys: np.ndarray  # [heads, positions / STRIP, head size, STRIP]
    values: np.ndarray  # [heads, head size / STRIP, positions, STRIP]
    steps: np.ndarray  # [heads, 2, positions]
    scores: np.ndarray  # [workers, QUERIES, positions]
    vectors: np.ndarray  # [workers, QUERIES, head size]


@bare_kernel
def remember(cache: Cache, head: int, position: int, key: np.ndarray, value: np.ndarray) -> None:
    key_step = cache.steps[head, 0, position] = rows.largest_magnitude(key) / f32(32767)
    rows.round_to_steps(key, key_step, cache.keys[head, position // STRIP, :, position % STRIP])
    highest = (1 << (8 * cache.values.itemsize - 1)) - 1
    step = cache.steps[head, 1, position] = rows.largest_magnitude(value) / f32(highest)
    for first in range(0, len(value), STRIP):
        rows.round_to_steps(value[first : first + STRIP], step, cache.values[head, first // STRIP, position])


@bare_kernel
def _weighted_rows(
    weights: np.ndarray, queries: int, table: np.ndarray, start: int, stop: int, out: np.ndarray, column: int
) -> None:
    """out[q, column:] = Σ_i weights[q, i] × table[i], over i from `start` to `stop`."""
    if queries == 1:
        strip = primitives.no_strip()
        for i in range(start, stop):
            strip = primitives.add_weighted(strip, weights, table, i)
        primitives.store_strips(strip, out, column)
    else:
        strips = primitives.no_strips()
        for i in range(start, stop):
            strips = primitives.add_weighted(strips, weights, table, i)
        primitives.store_strips(strips, out, column)


@bare_kernel
def _softmax(scores: np.ndarray, key_steps: np.ndarray, value_steps: np.ndarray) -> None:
    """Turn scores against integer keys into the weights of integer values."""
    for i in range(len(scores)):
        scores[i] *= key_steps[i]
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for i in range(len(bits)):  # floats order as these integers do, whose maximum runs in vector lanes
        top = max(top, np.int32(bits[i] ^ np.int32((bits[i] >> 31) & 0x7FFFFFFF)))
    largest, total = as_float(np.int32(top ^ ((top >> 31) & 0x7FFFFFFF))), f32(0)
    for i in range(len(scores)):
        scores[i] = rows.exponential(max(scores[i] - largest, f32(-40)))  # any less would be a slow subnormal
        total += scores[i]
    inverse = f32(1) / total
    for i in range(len(scores)):
        scores[i] *= value_steps[i] * inverse


@bare_kernel
def attend(
    team: np.ndarray,
    worker: int,
    cache: Cache,
    first_head: int,
    heads: int,
    sharing: int,
    window: int,
    position: int,
    queries: np.ndarray,
    out: np.ndarray,
) -> None:
    """For tokens from `position`, with `sharing` query heads to each of `heads` key-value heads."""
    size, scores, vectors = cache.keys.shape[2], cache.scores[worker], cache.vectors[worker]
    count, factor = len(queries) * sharing, f32(size**-0.5)
    tiles = (count + QUERIES - 1) // QUERIES
    while take(team, worker, heads * tiles):
        item = taken(team, worker)
        head, first = item // tiles, item % tiles * QUERIES
        used, stored = min(QUERIES, count - first), first_head + head
        start, stop = max(position + first // sharing + 1 - window, 0), position + (first + used - 1) // sharing + 1
        for q in range(used):
            query = queries[(first + q) // sharing][(head * sharing + (first + q) % sharing) * size :]
            for i in range(size):
                vectors[q, i] = query[i] * factor
        for strip in range(start // STRIP, (stop + STRIP - 1) // STRIP):
            _weighted_rows(vectors, used, cache.keys[stored, strip], np.int64(0), size, scores, strip * STRIP)
        for q in range(used):
            high = position + (first + q) // sharing + 1
            low = max(high - window, 0)
            _softmax(scores[q][low:high], cache.steps[stored, 0][low:], cache.steps[stored, 1][low:])
            for i in range(start, low):
                scores[q, i] = 0
            for i in range(high, stop):
                scores[q, i] = 0
        for strip in range(cache.values.shape[1]):
            _weighted_rows(scores, used, cache.values[stored, strip], start, stop, vectors, strip * STRIP)
        for q in range(used):
            rows.copy(vectors[q][:size], out[(first + q) // sharing][(head * sharing + (first + q) % sharing) * size :])
