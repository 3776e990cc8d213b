"""The packed matrix product: scale and round the inputs, multiply in integers, scale the results."""

import numpy as np
from numba import prange

from roleq_cli.runtime.kernels import primitives, rows
from roleq_cli.runtime.kernels.cpu import GROUP, LARGEST_INPUT, PAIRS_COLUMNS, PANEL, RUN, TILE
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
BATCH_TOKENS = 144 // TILE * TILE  # their rounded inputs stay in the cache
_SHARES_PER_WORKER = 4  # enough to keep threads even, few enough to keep memory streaming


@bare_kernel
def _note_surpluses(rounded: np.ndarray, surpluses: np.ndarray) -> None:
    """A digit is a trit plus one, so every total holds the inputs' sum. Paired columns add (x + 128)·y."""
    total, of_pairs, partners = np.int32(0), np.int32(0), rounded[4:]
    for i in range(len(rounded)):
        total = np.int32(total + rounded[i])
    for i in range(len(partners) if PAIRS_COLUMNS else 0):
        leads = np.int32(np.uint32(i) % np.uint32(GROUP)) & 0b10100 == 0  # columns 0 to 3 and 8 to 11
        of_pairs = np.int32(of_pairs + np.int32(leads * np.int32(rounded[i] + 128)) * partners[i])
    surpluses[0], surpluses[1] = total, total + of_pairs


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
        rounded = room.inputs[slot, term, token][: entry[GROUPS] * GROUP]
        step = room.steps[slot, term, token] = rows.largest_magnitude(wide) / np.float32(LARGEST_INPUT)
        rows.round_to_steps(wide, step, rounded)
        for i in range(len(wide), len(rounded)):
            rounded[i] = 0
        _note_surpluses(rounded, room.surpluses[slot, term, token])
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
def decode_panel(codes: np.ndarray, groups: int, digits: np.ndarray, starts: np.ndarray) -> None:
    """Also gives where each row's totals must start, to cancel what paired columns add."""
    sums = primitives.no_row_sums()
    for group in range(groups):
        sums = primitives.decode_group(sums, codes, digits, group)
    for i in range(PANEL):
        starts[i] = 0
    primitives.flush_rows(sums, starts)
    for i in range(PANEL):
        starts[i] = -starts[i]


@bare_kernel
def tile_totals(digits: np.ndarray, groups: int, starts: np.ndarray, inputs: np.ndarray, totals: np.ndarray) -> None:
    """totals[token, row] = Σ trit · input over a decoded panel, plus the token's surplus, for TILE tokens."""
    for token in range(TILE):
        rows.copy(starts, totals[token * PANEL :])
    for first in range(0, groups, RUN):
        sums = primitives.no_tile_sums()
        for group in range(first, min(first + RUN, groups)):
            sums = primitives.add_tile(sums, digits, inputs, GROUP * group)
        primitives.flush_rows(sums, totals)


@bare_kernel
def _gather(totals: np.ndarray, surplus: int, step: float, scales: np.ndarray, adds: bool, out: np.ndarray) -> None:
    if adds:
        for i in range(len(scales)):
            out[i] += step * np.float32(np.int32(totals[i] - surplus)) * scales[i]
    else:
        for i in range(len(scales)):
            out[i] = step * np.float32(np.int32(totals[i] - surplus)) * scales[i]


@bare_kernel
def _multiply_panel(
    store: Store, matrix: int, panel: int, room: Room, slot: int, worker: int, out: np.ndarray, start: int
) -> None:
    """Rows go straight to out[token, start:] if all the panel's are outputs, and otherwise to the room."""
    entry, digits, totals, tokens = store.table[matrix], room.digits[worker], room.totals[worker], len(out)
    groups, first_row, tiled = entry[GROUPS], panel * PANEL, tokens - tokens % TILE
    size, scales = 4 * PANEL * groups, store.floats[entry[AFTER] :][first_row : min(first_row + PANEL, entry[ROWS])]
    codes, place = store.codes[entry[CODES] + size * panel :], start + first_row
    if first_row + PANEL > entry[OUTPUTS]:
        out, place = room.products[slot], first_row
    if tiled:
        decode_panel(codes, groups, digits, room.starts[worker])
    for term in range(room.steps.shape[1]):
        steps, inputs, surpluses = room.steps[slot, term], room.inputs[slot, term], room.surpluses[slot, term]
        for first in range(0, tokens, TILE):
            last, used = min(first + TILE, tokens), 0
            for token in range(first, last):
                used += steps[token] != 0
            as_tile = last <= tiled and 2 * used >= TILE
            if as_tile:
                # While the tile is multiplied, fetch the room for its results and some of the next panel.
                for token in range(first, last):
                    for row in range(place, place + PANEL, 16):
                        primitives.prefetch(out[token], row)
                for offset in range(size * first // tiled, size * last // tiled, 64):
                    primitives.prefetch(codes, size + offset)
                tile_totals(digits, groups, room.starts[worker], inputs[first:], totals)
            for token in range(first, last if used or not term else first):
                if steps[token] != 0 or not term:
                    if not as_tile:
                        packed_totals(codes, groups, inputs[token], totals)
                    own, surplus = totals[as_tile * (token - first) * PANEL :], surpluses[token, int(as_tile)]
                    _gather(own, surplus, steps[token], scales, term > 0, out[token][place:])


@bare_kernel
def _finish(store: Store, matrix: int, wide: np.ndarray, out: np.ndarray) -> None:
    """Add what `_multiply_panel` left in the room, and the bias."""
    entry = store.table[matrix]
    targets, own, direct = store.indices[entry[FURTHER] :], out[: entry[OUTPUTS]], entry[OUTPUTS] // PANEL * PANEL
    rows.copy(wide[direct : len(own)], own[direct:])
    further = wide[len(own) : entry[ROWS]]
    for i in range(len(further)):
        own[np.uint32(targets[i])] += further[i]
    if entry[BIAS] != ABSENT:
        rows.add(store.floats[entry[BIAS] :], own)


@bare_kernel
def _start(store: Store, first: int, slot: int) -> int:
    """Where a matrix's outputs begin, after those of the matrices from `first`."""
    start = 0
    for earlier in range(first, first + slot):
        start += store.table[earlier, OUTPUTS]
    return start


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
            _multiply_panel(store, first + slot, panel, room, slot, worker, out[:tokens], _start(store, first, slot))
    while take(team, worker, count * tokens):
        token, slot = divmod(taken(team, worker), count)
        _finish(store, first + slot, room.products[slot, token], out[token][_start(store, first, slot) :])


@parallel_kernel
def multiply_one(matrices: tuple, inputs: np.ndarray, out: np.ndarray, arrays: tuple) -> None:
    """`multiply` for a store's first matrix. Plain tuples reach compiled code much faster than named ones."""
    team = new_team(len(arrays[-1]))
    for worker in prange(len(arrays[-1])):
        multiply(team, np.int64(worker), Store(*matrices), np.int64(0), np.int64(1), inputs, out, Room(*arrays))
