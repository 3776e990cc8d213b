"""Turning a branch's scales into one for each row, which is all that llama.cpp has."""

import numpy as np

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.errors import RoleqError
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.ternary.roles import Axis

_MOST_LOSS = 1e-6  # of the scales' energy, by rounding; float16 within its range loses 1e-7


class NotExportableError(RoleqError):
    """A packed model that llama.cpp cannot hold, though another conversion of its original would do."""


def _scales(model: PackedModel, site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Those of the rows, and those of the columns."""
    description = model.description(site)
    if description is None:
        raise NotExportableError(f"{site.name!r} is not ternary")
    layout = description.layout
    if len(layout.plane_units) > 1 or layout.hadamard:
        raise NotExportableError(f"{site.name!r} has {'a Hadamard' if layout.hadamard else 'more than one plane'}")
    matrix = model.source.packed.matrix(description)
    own, other = matrix.scales().astype(np.float64), matrix.cross_scales().astype(np.float64)
    return (own, other) if layout.axis is Axis.ROW else (other, own)


def _halved(site: Site, scales: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    if not np.square(halves - scales).sum() <= _MOST_LOSS * np.square(scales).sum():
        raise RoleqError(f"{site.name!r} has scales outside the range of float16, in which llama.cpp keeps them.")
    return halves


def fold_scales(model: PackedModel, half: Half, head_size: int) -> tuple[dict[Site, np.ndarray], np.ndarray]:
    """Each matrix's float16 row scales, and the factors by which the last reader's outputs have grown.

    The writer's inputs are linear in the rows of V, or of the up matrix, so its column scales move there.
    """
    (branch,) = half.branches
    both = {site: _scales(model, site) for site in half.sites}
    rows, columns = ({site: pair[side] for site, pair in both.items()} for side in (0, 1))
    for reader in branch.readers:
        if np.ptp(columns[reader]):
            raise NotExportableError(f"{reader.name!r} has column scales that fold into nothing")
        rows[reader] = rows[reader] * columns[reader][0]
    last, writer, moved = branch.readers[-1], branch.writer, columns[branch.writer]
    if half.is_attention:
        by_head = moved.reshape(last.shape[0] // head_size, -1, head_size)
        if np.ptp(by_head, axis=1).any():
            raise NotExportableError(f"{writer.name!r} has column scales that differ between heads that share values")
        moved = by_head[:, 0].flatten()
    typical = np.median(moved[moved > 0]) if moved.any() else 1.0  # stays behind, so that no scale gets much smaller
    rows[last], rows[writer] = rows[last] * moved / typical, rows[writer] * typical
    return {site: _halved(site, scales) for site, scales in rows.items()}, moved / typical
