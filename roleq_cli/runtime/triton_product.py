"""The Triton kernel that multiplies a few tokens straight from packed trits. Only this file imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_AT_ONCE = 16  # divides a panel on every CPU
_GROUPS_AT_ONCE = 32


@triton.jit
def _rows_product(
    codes: tl.tensor,
    inputs: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    outputs: tl.tensor,
    rows: int,
    columns: int,
    groups: tl.constexpr,
    panel: tl.constexpr,
    height: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    """A few rows for one token. Tiles are [groups, rows, the four bytes of a word]."""
    row, token = tl.program_id(0) * height + tl.arange(0, height), tl.program_id(1)
    byte = tl.arange(0, 4)[None, None, :]
    words = codes + 4 * (row // panel * groups * panel + row % panel)[None, :, None] + byte
    sums = tl.zeros((at_once, height, 4), tl.float32)
    for first in range(0, groups, at_once):
        group = first + tl.arange(0, at_once)[:, None, None]
        fraction = tl.load(words + 4 * panel * group, group < groups, 0).to(tl.int32)
        for digit in tl.static_range(5):
            column = 20 * group + 4 * digit + byte
            inside = column < columns
            value = tl.load(inputs + token * columns + column, inside, 0).to(tl.float32)
            fraction = (fraction & 255) * 3
            sums += ((fraction >> 8) - 1).to(tl.float32) * (value * tl.load(before + column, inside, 0))
    tl.store(outputs + token * rows + row, tl.sum(tl.sum(sums, 2), 0) * tl.load(after + row, row < rows, 0), row < rows)


def multiply(codes: Tensor, inputs: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """((inputs · before) @ tritsᵀ) · after, for codes [panels, groups, rows, 4]."""
    (_, groups, panel, _), rows = codes.shape, len(after)
    outputs = torch.empty(len(inputs), rows, device=inputs.device)
    with torch.cuda.device_of(inputs):
        kernel = _rows_product[triton.cdiv(rows, _ROWS_AT_ONCE), len(inputs)]
        kernel(codes, inputs, before, after, outputs, rows, len(before), groups, panel, _ROWS_AT_ONCE, _GROUPS_AT_ONCE)
    return outputs
