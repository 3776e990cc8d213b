"""The fit of a NumPy array or a torch tensor."""

from operator import index

import numpy as np

from roleq_cli.errors import RoleqError, about
from roleq_cli.ternary.bits import MAX_PLANES, Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.keys import FLOAT8_TABLES
from roleq_cli.ternary.matrix import Plane, TernaryMatrix
from roleq_cli.ternary.packing import Array, library_of
from roleq_cli.ternary.roles import AxisRule, Role
from roleq_cli.ternary.weights import Weights
from roleq_cli.ternary.workers import Workers
lazy from roleq_cli.ternary.device_fit import fit_on_device
lazy from roleq_cli.ternary.streaming_fit import fit_pieces


def check_planes(planes: int) -> None:
    if not 1 <= index(planes) <= MAX_PLANES:
        raise RoleqError(f"the number of planes must be from 1 to {MAX_PLANES}, not {planes}.")


def _as_weights(array: Array) -> Weights:
    library = library_of(array)
    type_name = array.dtype.name if library is np else str(array.dtype).removeprefix("torch.")
    if array.ndim != 2 or 0 in array.shape or type_name not in (*FloatType, *FLOAT8_TABLES):
        raise RoleqError(f"must be non-empty, 2-D and floating-point, not {type_name} {list(array.shape)}.")

    def read(rows: slice) -> np.ndarray:
        if library is np:
            return np.ascontiguousarray(array[rows], array.dtype.newbyteorder("=")).view(np.uint8)
        band = array[rows].cpu().contiguous()
        return band.reshape(-1).view(library.uint8).numpy().reshape(len(band), -1)

    return Weights.of_bytes(tuple(array.shape), type_name, read)


def fit(
    weights: Array,
    role: Role | str,
    *,
    axis: AxisRule | str = AxisRule.ROLE,
    planes: int = 1,
    scale_dtype: FloatType | str | None = None,
    threads: int | None = None,
) -> TernaryMatrix:
    """Fit an `[out, in]` matrix, with a scale for each row of a reader or each column of a writer.

    One plane is the exact optimum for every unit. Several are fitted jointly, on the CPU. Scales keep
    the weights' own type unless `scale_dtype` names another.
    """
    if (role := Role.parse(role)) is Role.KEEP:
        raise RoleqError("only a reader or a writer can be fitted.")
    check_planes(planes)
    unit_axis = AxisRule.parse(axis).axis_for(role)
    scale_type = FloatType.parse_or_none(scale_dtype)
    weights = np.asarray(weights) if library_of(weights) is np else weights.detach()
    with about("the matrix"), Workers(threads) as workers:
        source = _as_weights(weights)
        units = unit_axis.units_and_length(source.shape)[0]
        layout = Layout(source.shape, unit_axis, scale_type or source.float_type, (units,) * planes)
        if planes == 1 and getattr(weights, "is_cuda", False):
            if matrix := fit_on_device(weights, layout):
                return matrix
            source.refuse_non_finite()

        pieces = list(fit_pieces(source, layout, workers))
    payloads, scales = np.hstack([p.payloads for p in pieces]), np.hstack([p.scale_keys for p in pieces])
    return TernaryMatrix(layout, tuple(map(Plane, payloads, scales, strict=True)))
