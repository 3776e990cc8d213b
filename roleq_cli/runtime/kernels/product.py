"""The packed matrix product: scale and round the inputs, multiply in integers, scale the results."""

import numpy as np
from numba import prange

from roleq_cli.runtime.kernels import primitives, rows
from roleq_cli.runtime.kernels.cpu import GROUP, PANEL, RUN, TILE
from roleq_cli.runtime.kernels.store import (
    ABSENT,
    AFTER,
    BEFORE,
    BIAS,
    CODES,
    COLUMNS,
    FURTHER,
    GROUPS,
    HADAMARD,
    INPUTS,
    OUTPUTS,
    PANELS,
    ROWS,
    Room,
    Store,
)
from roleq_cli.runtime.kernels.team import new_team, take, taken
from roleq_cli.ternary.kernels.compiling import bare_kernel, parallel_kernel

# A token gets a second term if the step of its first is above this share of its root mean square.
COARSEST_STEP = 1 / 8
USUAL_TERMS, PRECISE_TERMS = 2, 3
BATCH_TOKENS = 24 * TILE  # their rounded inputs stay in the cache
_SHARES_PER_WORKER = 4  # enough to keep threads even, few enough to keep memory streaming


@bare_kernel
def _prepare(store: Store, matrix: int, values: np.ndarray, room: Room, slot: int, token: int, worker: int) -> None:
    entry = store.table[matrix]
    wide, before, sources = (
        room.spare[worker, 0][: entry[COLUMNS]],
        store.floats[entry[BEFORE] :],
        store.indices[entry[FURTHER] :],
    )
    own, further = wide[: entry[INPUTS]], wide[entry[INPUTS] :]
    rows.copy(values[: len(own)], own)
    if entry[HADAMARD]:
        rows.hadamard_in_place(own, entry[HADAMARD], room.spare[worker, 1])
    for i in range(len(further)):
        further[i] = own[sources[i]]
    for i in range(len(wide)):
        wide[i] *= before[i]
    terms = room.steps.shape[1]
    # Every later token attends to the first, so its rounding errors would not average out.
    may_stop = terms == USUAL_TERMS and not room.opens[token]
    fine_enough = COARSEST_STEP * np.sqrt(rows.mean_square(wide)) if may_stop else 0.0
    for term in range(terms):
        room.steps[slot, term, token] = 0
    for term in range(terms):
        rounded, total = room.inputs[slot, term, token][: entry[GROUPS] * GROUP], np.int32(0)
        step = room.steps[slot, term, token] = rows.round_to_integers(wide, 127, rounded)
        for i in range(len(wide), len(rounded)):
            rounded[i] = 0
        for i in range(len(wide)):
            total = np.int32(total + rounded[i])
        room.input_sums[slot, term, token] = total
        if step < fine_enough:
            break
        for i in range(len(wide)):
            wide[i] -= step * np.float32(rounded[i])


@bare_kernel
def packed_totals(codes: np.ndarray, groups: int, inputs: np.ndarray, totals: np.ndarray) -> None:
    """totals[row] = Σ digit · input over a panel, for one token."""
    for i in range(PANEL):
        totals[i] = 0
    for first in range(0, groups, RUN):
        sums = primitives.no_packed_sums()
        for group in range(first, min(first + RUN, groups)):
            sums = primitives.add_packed(sums, codes, 4 * PANEL * group, inputs, GROUP * group)
        primitives.flush_packed(sums, totals)


@bare_kernel
def decode_panel(codes: np.ndarray, groups: int, digits: np.ndarray) -> None:
    for group in range(groups):
        primitives.decode_group(codes, 4 * PANEL * group, digits, GROUP * PANEL * group)


@bare_kernel
def tile_totals(digits: np.ndarray, groups: int, inputs: np.ndarray, totals: np.ndarray) -> None:
    """totals[token, row] = Σ digit · input over a decoded panel, for TILE tokens."""
    for i in range(TILE * PANEL):
        totals[i] = 0
    for first in range(0, groups, RUN):
        sums = primitives.no_tile_sums()
        for four in range(5 * first, 5 * min(first + RUN, groups)):
            sums = primitives.add_tile(sums, digits, inputs, 4 * four)
        primitives.flush_tile(sums, totals)


@bare_kernel
def _gather(totals: np.ndarray, surplus: int, step: float, adds: bool, out: np.ndarray) -> None:
    """A digit is a trit plus one, so the sum of the inputs comes off again."""
    if adds:
        for i in range(len(out)):
            out[i] += step * np.float32(np.int32(totals[i] - surplus))
    else:
        for i in range(len(out)):
            out[i] = step * np.float32(np.int32(totals[i] - surplus))


@bare_kernel
def _multiply_panel(store: Store, matrix: int, panel: int, room: Room, slot: int, tokens: int, worker: int) -> None:
    groups, digits, totals = store.table[matrix, GROUPS], room.digits[worker], room.totals[worker]
    size, tiled, products = 4 * PANEL * groups, tokens - tokens % TILE, room.products[slot]
    codes = store.codes[store.table[matrix, CODES] + size * panel :]
    if tiled:
        decode_panel(codes, groups, digits)
    for term in range(room.steps.shape[1]):
        steps, inputs, surpluses = room.steps[slot, term], room.inputs[slot, term], room.input_sums[slot, term]
        for first in range(0, tokens, TILE):
            last, used = min(first + TILE, tokens), 0
            for token in range(first, last):
                used += steps[token] != 0
            as_tile = last <= tiled and 2 * used >= TILE
            if as_tile:
                # While the tile is multiplied, fetch the room for its results and some of the next panel.
                for token in range(first, last):
                    for row in range(panel * PANEL, (panel + 1) * PANEL, 16):
                        primitives.prefetch(products[token], row)
                for offset in range(size * first // tiled, size * last // tiled, 64):
                    primitives.prefetch(codes, size + offset)
                tile_totals(digits, groups, inputs[first:], totals)
            for token in range(first, last if used or not term else first):
                if steps[token] != 0 or not term:
                    if not as_tile:
                        packed_totals(codes, groups, inputs[token], totals)
                    own, out = totals[as_tile * (token - first) * PANEL :], products[token][panel * PANEL :]
                    _gather(own, surpluses[token], steps[token], term > 0, out[:PANEL])


@bare_kernel
def _finish(store: Store, matrix: int, wide: np.ndarray, out: np.ndarray) -> None:
    entry = store.table[matrix]
    after, targets, own = store.floats[entry[AFTER] :], store.indices[entry[FURTHER] :], out[: entry[OUTPUTS]]
    for i in range(len(own)):
        own[i] = wide[i] * after[i]
    further, scales = wide[len(own) : entry[ROWS]], after[len(own) :]
    for i in range(len(further)):
        own[np.uint32(targets[i])] += further[i] * scales[i]
    if entry[BIAS] != ABSENT:
        rows.add(store.floats[entry[BIAS] :], own)


@bare_kernel
def multiply(
    team: np.ndarray, worker: int, store: Store, first: int, count: int, inputs: np.ndarray, out: np.ndarray, room: Room
) -> None:
    """out[token] = the outputs of `count` matrices from `first`, one after another, for inputs[token]."""
    tokens, panels = len(inputs), 0
    while take(team, worker, count * tokens):
        item = taken(team, worker)
        _prepare(store, first + item % count, inputs[item // count], room, item % count, item // count, worker)
    for slot in range(count):
        panels += store.table[first + slot, PANELS]
    shares = min(panels, _SHARES_PER_WORKER * len(room.totals) * (3 if tokens >= TILE else 1))
    while take(team, worker, shares):
        item = taken(team, worker)
        for index in range(item * panels // shares, (item + 1) * panels // shares):
            slot, panel = 0, index
            while panel >= store.table[first + slot, PANELS]:
                slot, panel = slot + 1, panel - store.table[first + slot, PANELS]
            _multiply_panel(store, first + slot, panel, room, slot, tokens, worker)
    while take(team, worker, count * tokens):
        item = taken(team, worker)
        (token, slot), start = divmod(item, count), 0
        for earlier in range(slot):
            start += store.table[first + earlier, OUTPUTS]
        _finish(store, first + slot, room.products[slot, token], out[token][start:])


@parallel_kernel
def multiply_one(matrices: tuple, inputs: np.ndarray, out: np.ndarray, arrays: tuple) -> None:
    """`multiply` for a store's first matrix. Plain tuples reach compiled code much faster than named ones."""
    team = new_team(len(arrays[-1]))
    for worker in prange(len(arrays[-1])):
        multiply(team, np.int64(worker), Store(*matrices), np.int64(0), np.int64(1), inputs, out, Room(*arrays))
