"""Laying ternary matrices out for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from roleq_cli.runtime.kernels import store as field
from roleq_cli.runtime.kernels.cpu import GROUP, PANEL
from roleq_cli.runtime.kernels.relaying import add_plane, to_fractions
from roleq_cli.runtime.kernels.store import ABSENT, Store
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.kernels.arrays import aligned_zeros, frozen
from roleq_cli.ternary.keys import values_of
from roleq_cli.ternary.matrix import TernaryMatrix
from roleq_cli.ternary.packing import pack_trits, trit_range
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import Workers


@dataclass(frozen=True)
class Entry:
    """A matrix that is read only when its turn comes. If `flipped`, its stored rows are its inputs."""

    layout: Layout
    read: Callable[[], TernaryMatrix]
    flipped: bool = False
    bias: np.ndarray | None = None


def can_look_up(layout: Layout) -> bool:
    """Whether `read_row` can serve this matrix as an embedding."""
    whole_planes = set(layout.plane_units) == {layout.units}
    return layout.axis is Axis.ROW and whole_planes and not layout.cross_scales and not layout.hadamard


def _table(entries: Sequence[Entry]) -> tuple[np.ndarray, int, int, int]:
    """The table, and the lengths of the codes, floats and indices."""
    table, codes, floats, indices = np.zeros((len(entries), field.FIELDS), np.int64), 0, 0, 0
    for row, entry in zip(table, entries, strict=True):
        layout = entry.layout
        outputs, inputs = layout.shape[::-1] if entry.flipped else layout.shape
        further, by_row = sum(layout.plane_units[1:]), layout.axis.flipped(entry.flipped) is Axis.ROW
        rows, columns = (outputs + further, inputs) if by_row else (outputs, inputs + further)
        panels, groups = -(-rows // PANEL), -(-columns // GROUP)
        row[: field.CODES] = outputs, inputs, rows, columns, panels, groups, layout.hadamard
        bias = ABSENT if entry.bias is None else floats + columns + rows
        row[field.CODES :] = codes, floats, floats + columns, bias, indices
        codes, indices = codes + 4 * PANEL * panels * groups, indices + further
        floats += columns + rows + (entry.bias is not None) * outputs
    return table, codes, floats, indices


def _fill(store: Store, row: np.ndarray, entry: Entry) -> None:
    matrix, layout = entry.read(), entry.layout
    by_row, length = layout.axis.flipped(entry.flipped) is Axis.ROW, layout.unit_length
    codes = store.codes[row[field.CODES] :][: 4 * PANEL * row[field.PANELS] * row[field.GROUPS]]
    words, first = codes.view(np.uint32).reshape(row[field.PANELS], row[field.GROUPS], PANEL), 0
    before, after = store.floats[row[field.BEFORE] :], store.floats[row[field.AFTER] :]
    scales, cross = (after, before) if by_row else (before, after)
    cross[:length] = matrix.cross_scales()
    for index, (plane, units) in enumerate(zip(matrix.planes, layout.plane_units, strict=True)):
        payload, shape = plane.payload, (units, length) if by_row else (length, units)
        if entry.flipped:
            payload = pack_trits(trit_range(payload, 0, units * length).reshape(shape[::-1]).T)
        add_plane(frozen(payload), *shape, *((first, 0) if by_row else (0, first)), words)
        scales[first : first + units] = values_of(plane.scale_keys, layout.scale_type)
        if index:
            store.indices[row[field.FURTHER] + first - layout.units :][:units] = matrix.covered(index)
        first += units
    to_fractions(codes)
    if entry.bias is not None:
        store.floats[row[field.BIAS] :][: row[field.OUTPUTS]] = entry.bias


def build_stores(groups: Sequence[Sequence[Entry]], workers: Workers) -> list[Store]:
    """A store for each group of entries."""
    stores, jobs = [], []
    for entries in groups:
        table, codes, floats, indices = _table(entries)
        stores.append(
            Store(table, aligned_zeros(np.uint8, codes), np.zeros(floats, np.float32), np.zeros(indices, np.int32))
        )
        jobs += [(stores[-1], row, entry) for row, entry in zip(table, entries, strict=True)]
    jobs.sort(key=lambda job: -job[1][field.ROWS] * job[1][field.COLUMNS])  # so that no thread ends alone
    list(workers.map(lambda job: _fill(*job), jobs))
    return stores
