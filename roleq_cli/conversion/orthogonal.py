"""Gradient descent over orthogonal matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOMENTUM = 0.8


def random_orthogonal(*shape: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(shape, generator=generator, dtype=torch.float64)).Q.float()


def descend(rotation: Tensor, gradient_of: Callable[[Tensor], Tensor], steps: int, angle: float) -> Tensor:
    """Improve rotations [..., n, n]. `gradient_of(R)` is Rᵀ · ∂loss/∂R.

    Each step is a Cayley transform that turns a typical vector by `angle`, falling to zero.
    """
    size, velocity = rotation.shape[-1], torch.zeros_like(rotation)
    identity = torch.eye(size, device=rotation.device)
    for step in range(steps):
        gradient = gradient_of(rotation)
        velocity = _MOMENTUM * velocity + gradient - gradient.mT
        spread = velocity.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-30) / size**0.5
        half_turn = velocity / spread * (angle * (1 - step / steps) / 2)
        rotation = torch.linalg.solve(identity + half_turn, 2 * rotation, left=False) - rotation
    # One Newton step takes out what rounding has added.
    precise = rotation.double()
    return (1.5 * precise - 0.5 * precise @ (precise.mT @ precise)).float()
