"""The Triton kernel that multiplies a few tokens straight from packed trits.

With c a byte less 128, the number that its first k trits spell is p_k = round(c · 3^k / 256). A trit is
p_k − 3 · p_(k−1), so Σ trit_k · x_k = Σ p_k · (x_k − 3 · x_(k+1)), and a weight takes three float operations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_AT_ONCE = 16  # divides a panel on every CPU
_GROUPS_AT_ONCE = 128
_WARPS = 16
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float32 no fraction
_NEARLY_ONE = tl.constexpr(1 - 2**-20)  # the byte 0 gives ties, which must round up


@triton.jit
def _rows_product(
    words: tl.tensor,
    inputs: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    outputs: tl.tensor,
    rows: int,
    columns: tl.constexpr,
    panel: tl.constexpr,
    height: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    """A few rows for one token. Tiles are [groups, rows] of words, each of four bytes."""
    groups: tl.constexpr = (columns + 19) // 20
    top, token, line = tl.program_id(0) * height, tl.program_id(1), tl.arange(0, height)
    words += tl.multiple_of(top // panel * groups * panel + top % panel, height)
    sums = tl.zeros((at_once, height), tl.float32)
    for first in range(0, groups, at_once):
        group = first + tl.arange(0, at_once)[:, None]
        word = tl.load(words + panel * group + line[None, :], group < groups, 0) ^ -0x7F7F7F80
        for byte in tl.static_range(4):
            centred, later = (word >> 8 * byte).to(tl.int8).to(tl.float32), 0.0
            for digit in tl.static_range(4, -1, -1):
                column = 20 * group + 4 * digit + byte
                value = tl.load(inputs + token * columns + column, column < columns, 0).to(tl.float32)
                value *= tl.load(before + column, column < columns, 0)
                spelled = centred * (3 ** (digit + 1) / 256 * _NEARLY_ONE) + _ROUNDER - _ROUNDER
                sums += spelled * (value - 3 * later)
                later = value
    row = top + line
    tl.store(outputs + token * rows + row, tl.sum(sums, 0) * tl.load(after + row, row < rows, 0), row < rows)


def multiply(words: Tensor, inputs: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """((inputs · before) @ tritsᵀ) · after, for int32 words [panels, groups, rows]."""
    rows, panel = len(after), words.shape[2]
    outputs = torch.empty(len(inputs), rows, device=inputs.device)
    with torch.cuda.device_of(inputs):
        kernel = _rows_product[triton.cdiv(rows, _ROWS_AT_ONCE), len(inputs)]
        sizes = (rows, len(before), panel, _ROWS_AT_ONCE, _GROUPS_AT_ONCE)
        kernel(words, inputs, before, after, outputs, *sizes, num_warps=_WARPS)
    return outputs
