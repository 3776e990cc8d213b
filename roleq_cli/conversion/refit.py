"""With the trits fixed, give each row the scales that make (w − ŵ)ᵀH(w − ŵ) least.

For one plane that is a = tᵀHw / tᵀHt. Several planes make a small system of equations.
"""

from dataclasses import replace

import torch
from torch import Tensor

from roleq_cli.conversion.feedback import Rounding

_RIDGE = 1e-5  # holds a scale where it was if its plane is empty, or repeats another


def refit_rows(weight: Tensor, hessian: Tensor, rounding: Rounding) -> Rounding:
    """For a matrix whose units are rows."""
    planes = rounding.trits.to(weight.dtype)
    if rounding.cross is not None:
        planes *= rounding.cross
    curved = torch.zeros_like(planes)
    used = rounding.trits.any(dim=2)
    curved[used] = planes[used] @ hessian
    gram = torch.stack([(curved * plane).sum(2) for plane in planes]).permute(2, 0, 1).double()
    before = rounding.scales.T.double()[..., None]
    pull = (curved * weight).sum(2).T.double()[..., None] - gram @ before
    ridge = _RIDGE * gram.diagonal(dim1=1, dim2=2).amax(1).clamp_min(1e-300)[:, None, None]
    change = torch.linalg.solve(gram + ridge * torch.eye(len(planes), device=weight.device), pull)
    return replace(rounding, scales=(before + change)[..., 0].T.to(weight.dtype))
