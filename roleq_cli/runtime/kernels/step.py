"""A Llama-like model's whole forward pass over some new tokens, as one compiled call."""

from typing import NamedTuple

import numpy as np
from numba import prange

from roleq_cli.runtime.kernels import rows
from roleq_cli.runtime.kernels.attention import Cache, attend, remember
from roleq_cli.runtime.kernels.product import multiply
from roleq_cli.runtime.kernels.relaying import read_row
from roleq_cli.runtime.kernels.store import INPUTS, Room, Store
from roleq_cli.runtime.kernels.team import new_team, take, taken
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.kernels.compiling import bare_kernel, parallel_kernel
from roleq_cli.ternary.kernels.scalars import widened

ROTATION_SHARES = 16
_HALF = FloatType.FLOAT16.layout


class Model(NamedTuple):
    """The store holds each block's matrices in order, then the embedding, then the head unless it is tied.

    If it lacks those two, the caller fills the stream, and finds the final state in the first row of the inputs.
    """

    gains: np.ndarray  # [2 × blocks + 1, width]
    head_gains: np.ndarray  # [blocks, 2, head size] for queries and keys, or no blocks
    windows: np.ndarray  # [blocks]
    rotation: np.ndarray  # float16 keys [width, width], or no rows
    heads: int
    value_heads: int
    attention_readers: int
    mlp_readers: int
    epsilon: float


class Activations(NamedTuple):
    """Each has a row for every token, but for `shares` and `logits`."""

    stream: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    shares: np.ndarray  # [ROTATION_SHARES, 2, width]
    logits: np.ndarray  # [1, vocabulary]


@bare_kernel
def _turn(vector: np.ndarray, cosines: np.ndarray, sines: np.ndarray) -> None:
    """RoPE, on as many pairs as there are angles."""
    second = vector[len(cosines) :]
    for i in range(len(cosines)):
        vector[i], second[i] = (
            vector[i] * cosines[i] - second[i] * sines[i],
            second[i] * cosines[i] + vector[i] * sines[i],
        )


@bare_kernel
def _place(
    model: Model, block: int, head: int, cache: Cache, position: int, angles: np.ndarray, outputs: np.ndarray
) -> None:
    """Normalise and turn one key-value head's queries and key, and put the key and the value in the cache."""
    size, sharing = cache.keys.shape[2], model.heads // model.value_heads
    for index in range(sharing + 1):
        is_key = index == sharing
        vector = outputs[(model.heads + head if is_key else head * sharing + index) * size :][:size]
        if len(model.head_gains):
            rows.rms_norm(vector, model.head_gains[block, int(is_key)], model.epsilon, vector)
        _turn(vector, angles[0], angles[1])
    key, value = (
        outputs[(model.heads + head) * size :][:size],
        outputs[(model.heads + model.value_heads + head) * size :][:size],
    )
    remember(cache, block * model.value_heads + head, position, key, value)


@bare_kernel
def _add_and_norm(
    team: np.ndarray, worker: int, model: Model, norm: int, now: Activations, first: int, count: int
) -> None:
    while take(team, worker, count - first):
        token = first + taken(team, worker)
        if norm:
            rows.add(now.outputs[token], now.stream[token])
        rows.rms_norm(now.stream[token], model.gains[norm], model.epsilon, now.inputs[token])


@bare_kernel
def _add_rotated_share(model: Model, share: int, stream: np.ndarray, line: np.ndarray, out: np.ndarray) -> None:
    """Some rows' part of Rᵀ · diag(gain) · R · stream."""
    for i in range(len(out)):
        out[i] = 0
    for row in range(share * len(out) // ROTATION_SHARES, (share + 1) * len(out) // ROTATION_SHARES):
        keys, total = model.rotation[row], np.float32(0)
        for i in range(len(out)):
            line[i] = widened(keys[i], _HALF)
            total += line[i] * stream[i]
        total *= model.gains[-1, row]
        for i in range(len(out)):
            out[i] += total * line[i]


@bare_kernel
def _leave(team: np.ndarray, worker: int, model: Model, now: Activations, last: int) -> None:
    """The last token's final state, into the first row of the inputs."""
    stream, state = now.stream[last], now.inputs[0][: now.stream.shape[1]]
    while take(team, worker, np.int64(1)):
        rows.add(now.outputs[last], stream)
        rows.rms_norm(stream, model.gains[-1], model.epsilon, state)
    if len(model.rotation):
        while take(team, worker, np.int64(ROTATION_SHARES)):
            share = taken(team, worker)
            _add_rotated_share(model, share, stream, now.shares[share, 0], now.shares[share, 1])
        while take(team, worker, np.int64(1)):
            for share in range(1, ROTATION_SHARES):
                rows.add(now.shares[share, 1], now.shares[0, 1])
            factor = np.float32(1 / np.sqrt(rows.mean_square(stream) + model.epsilon))
            for i in range(len(state)):
                state[i] = now.shares[0, 1, i] * factor


@bare_kernel
def _work(
    team: np.ndarray,
    worker: int,
    model: Model,
    store: Store,
    cache: Cache,
    now: Activations,
    room: Room,
    head_room: Room,
    tokens: np.ndarray,
    position: int,
    angles: np.ndarray,
    wants_logits: bool,
) -> None:
    count, one, heads = len(tokens), np.int64(1), model.value_heads
    inputs, outputs, per_block = (
        now.inputs[:count],
        now.outputs[:count],
        model.attention_readers + model.mlp_readers + 2,
    )
    embedding = per_block * len(model.windows)
    has_ends = len(store.table) > embedding
    while take(team, worker, count * has_ends):
        token = taken(team, worker)
        read_row(store, embedding, tokens[token], now.stream[token])
    for block in range(len(model.windows)):
        attention = per_block * block
        mlp = attention + model.attention_readers + 1
        _add_and_norm(team, worker, model, 2 * block, now, np.int64(0), count)
        multiply(team, worker, store, attention, model.attention_readers, inputs, outputs, room)
        parts = 1 if count > 1 else min(heads, len(room.totals))  # one token's heads are shared out
        while take(team, worker, count * parts):
            item = taken(team, worker)
            token, part = divmod(item, parts)
            for head in range(part * heads // parts, (part + 1) * heads // parts):
                _place(model, block, head, cache, position + token, angles[token], outputs[token])
        # Of the last block's outputs, only the last token's are ever read.
        first = count - wants_logits if block == len(model.windows) - 1 else 0
        if first == count:
            return
        live, results, window = inputs[first:], outputs[first:], model.windows[block]
        attend(team, worker, cache, block * heads, heads, model.heads // heads, window, position + first, results, live)
        multiply(team, worker, store, mlp - 1, one, live, results, room)

        _add_and_norm(team, worker, model, 2 * block + 1, now, first, count)
        multiply(team, worker, store, mlp, model.mlp_readers, live, results, room)
        hidden = store.table[mlp + model.mlp_readers, INPUTS]
        while take(team, worker, len(live)):
            token = taken(team, worker)
            rows.gated(results[token], results[token][hidden:], live[token][:hidden])
        multiply(team, worker, store, mlp + model.mlp_readers, one, live, results, room)
    _leave(team, worker, model, now, count - 1)
    if has_ends:
        multiply(team, worker, store, len(store.table) - 1, one, now.inputs[:1], now.logits, head_room)


@parallel_kernel
def step(
    model: tuple,
    store: tuple,
    cache: tuple,
    now: tuple,
    room: tuple,
    head_room: tuple,
    tokens: np.ndarray,
    position: int,
    angles: np.ndarray,
    wants_logits: bool,
) -> None:
    """Add tokens at `position` to the cache. `angles` is [tokens, 2, pairs], their cosines and sines."""
    team = new_team(len(room[-1]))
    for worker in prange(len(room[-1])):
        parts = Model(*model), Store(*store), Cache(*cache), Activations(*now), Room(*room), Room(*head_room)
        _work(team, np.int64(worker), *parts, tokens, position, angles, wants_logits)
