"""The modules that stand in for transformers' own around a model's matrices."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    """A gated MLP, whose gate and up matrices are two readers or one fused."""

    def __init__(self, readers: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.readers = nn.ModuleList(nn.Identity() for _ in range(readers))
        self.writer: nn.Module = nn.Identity()
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = [reader(inputs) for reader in self.readers]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=-1)
        return self.writer(self.activation(gate) * up)


class Experts(nn.ModuleList):
    """A mixture's experts as separate modules, where transformers keeps one 3-D tensor."""

    def forward(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        total = torch.zeros_like(inputs)
        for number in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == number)
            total.index_add_(0, tokens, (self[number](inputs[tokens]) * shares[tokens, ranks, None]).to(total.dtype))
        return total


class RotatedNorm(nn.Module):
    """The last norm of a rotated model with tied embeddings. Its gain acts in the original basis."""

    rotation: Tensor

    def __init__(self, norm: nn.Module, rotation: Tensor) -> None:
        super().__init__()
        self.norm = norm
        self.register_buffer("rotation", rotation, persistent=False)

    def forward(self, stream: Tensor) -> Tensor:
        return self.norm(stream @ self.rotation.T) @ self.rotation
