"""What error feedback needs to know of a matrix's inputs."""

import torch
from torch import Tensor

from roleq_cli.conversion.products import Arithmetic

# The first token's activations can be a thousand times the others'. Unchecked, they would set the damping
# for all, and drown the rest in rounding. So no token counts for more than this many typical ones' size.
_LARGEST_SIZE = 8.0
_PANEL = 512


class Hessian:
    """H = XᵀX, and with drift correction XᵀD for what D the matrix should make up."""

    def __init__(self, width: int, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._upper = torch.zeros(width, width, device=arithmetic.device)
        self._sums: list[Tensor] = []
        self.drift: Tensor | None = None

    def add(self, inputs: Tensor, drift: Tensor | None = None) -> None:
        inputs, arithmetic = inputs.reshape(-1, len(self._upper)), self._arithmetic
        self._sums.append(inputs.sum(1))
        sizes = inputs.norm(dim=1, keepdim=True)
        limit = _LARGEST_SIZE * sizes.median()
        shares = torch.where((sizes > limit) & (limit > 0), limit / sizes, 1.0)
        weighted = inputs * shares
        mean = weighted.mean(0)  # kept out of the 16-bit products, whose rounding it would magnify
        rows = weighted.sub_(mean).to(arithmetic.dtype)
        self._upper.addr_(mean, mean, alpha=len(rows))
        for start in range(0, rows.shape[1], _PANEL):  # H is symmetric, so half of it will do
            self._upper[start : start + _PANEL, start:] += rows[:, start : start + _PANEL].T @ rows[:, start:]
        if drift is not None:
            drift = drift.reshape(len(rows), -1) * shares
            overlap = arithmetic.product(rows.T, drift).addr_(mean, drift.sum(0))
            self.drift = overlap if self.drift is None else self.drift.add_(overlap)

    @property
    def is_empty(self) -> bool:
        return not self._upper.diagonal().any()

    @property
    def is_singular(self) -> bool:
        """Whether a channel is dead, or fewer different tokens were seen than there are channels."""
        return not self._upper.diagonal().all() or len(torch.cat(self._sums).unique()) < len(self._upper)

    def matrix(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)
