"""The exact fit of a torch tensor on its own device, such as a GPU."""

import numpy as np
import torch

from roleq_cli.ternary.bits import TRITS_PER_BYTE, Layout
from roleq_cli.ternary.keys import keys_of, refuse_lost_values
from roleq_cli.ternary.matrix import Plane, TernaryMatrix
from roleq_cli.ternary.packing import pack_trits
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.triton_support import runs_triton
from roleq_cli.ternary.workers import runs
lazy from roleq_cli.ternary.triton_fit import fit_and_pack

_BLOCK_WEIGHTS = 1 << 24
_LONGEST_IN_REGISTERS = 1 << 15


def fit_rows(units: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each finite row, the least magnitude in its best prefix, and the prefix's mean, in float64."""
    falling = units.double().abs().sort(dim=1, descending=True).values
    # A power of two keeps sums and squares in range without rounding anything.
    exponents = torch.frexp(falling[:, :1]).exponent.clamp(-1000, 1000).long()
    factors = ((exponents + 1023) << 52).view(torch.float64)
    sums = (falling / factors).cumsum(dim=1)
    last = (sums * sums / torch.arange(1, units.shape[1] + 1, device=units.device)).argmax(dim=1, keepdim=True)
    return falling.gather(1, last)[:, 0], (sums.gather(1, last) / (last + 1) * factors)[:, 0]


def _sort_and_pack(weights: torch.Tensor, by_row: bool) -> tuple[torch.Tensor, torch.Tensor]:
    units = weights if by_row else weights.T
    fits = [fit_rows(units[run]) for run in runs(len(units), max(_BLOCK_WEIGHTS // units.shape[1], 1))]
    cutoffs, means = (torch.cat(parts) for parts in zip(*fits, strict=True))
    payloads = []
    for rows in runs(len(weights), TRITS_PER_BYTE * max(_BLOCK_WEIGHTS // TRITS_PER_BYTE // weights.shape[1], 1)):
        band = weights[rows].double()
        chosen = band.abs() >= (cutoffs[rows, None] if by_row else cutoffs)
        payloads.append(pack_trits(band.sign().to(torch.int8) * chosen))
    return torch.cat(payloads), means


def fit_on_device(weights: torch.Tensor, layout: Layout, use_triton: bool | None = None) -> TernaryMatrix | None:
    """One exact plane, or None if a weight is not finite. Only the packed bytes and the scales leave the device."""
    by_row, weights = layout.axis is Axis.ROW, weights.bfloat16() if weights.itemsize == 1 else weights
    use_triton = runs_triton(weights.device) if use_triton is None else use_triton
    if use_triton and weights.itemsize <= 4 and layout.unit_length <= _LONGEST_IN_REGISTERS:
        payload, means = fit_and_pack(weights, by_row)
    elif weights.isfinite().all():
        payload, means = _sort_and_pack(weights, by_row)
    else:
        return None
    if not np.isfinite(scales := means.cpu().numpy()).all():
        return None
    scale_keys = keys_of(scales, layout.scale_type)
    refuse_lost_values(scale_keys, scales > 0, layout.scale_type)
    return TernaryMatrix(layout, (Plane(payload.cpu().numpy(), scale_keys),))
