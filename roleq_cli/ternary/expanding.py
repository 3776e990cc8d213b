"""From a ternary matrix to dense weights of a chosen type, by the quickest exact way."""

import numpy as np

from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.kernels.coding import decode
from roleq_cli.ternary.keys import keys_of, refuse_lost_values
from roleq_cli.ternary.matrix import TernaryMatrix
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import runs

_SIMPLE_RUN = 1 << 21
_GENERAL_RUN = 1 << 18  # NumPy's temporaries should stay in the cache


def row_runs(matrix: TernaryMatrix) -> list[slice]:
    """Runs of rows that are worth one call of `dense_keys`."""
    layout = matrix.layout
    step = max((_SIMPLE_RUN if layout.is_simple else _GENERAL_RUN) // layout.shape[1], 1)
    return runs(layout.shape[0], max(step, layout.hadamard * layout.transposed))


def rounded(values: np.ndarray, float_type: FloatType, saturate: bool) -> np.ndarray:
    """The keys of `values`. Those that are too large become the largest if `saturate`, else are refused."""
    keys = keys_of(values, float_type)
    overflowed = keys & (float_type.sign_bit - 1) >= float_type.layout.infinity
    if overflowed.any() and not saturate:
        refuse_lost_values(keys, np.zeros((), bool), float_type)
    return keys - overflowed


def dense_keys(matrix: TernaryMatrix, rows: slice, float_type: FloatType, saturate: bool = False) -> np.ndarray:
    """The keys of a run of rows. A type in which a unit's scale would be infinite or zero is refused."""
    layout, scale_keys = matrix.layout, matrix.planes[0].scale_keys
    if float_type is not layout.scale_type:
        scales = matrix.scales()
        scale_keys = rounded(scales, float_type, saturate)
        if not saturate:
            refuse_lost_values(scale_keys, scales != 0, float_type)
    if not layout.is_simple:
        return rounded(matrix.dense(rows), float_type, saturate)
    keys = np.empty((rows.stop - rows.start, layout.shape[1]), float_type.key_dtype)
    decode(matrix.planes[0].payload, scale_keys, layout.axis is Axis.COLUMN, rows.start, keys)
    return keys
