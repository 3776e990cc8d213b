"""What error feedback needs to know of a matrix's inputs, or of the gradients at its outputs."""

import torch
from torch import Tensor

from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.team import Team

# The first token's activations can be a thousand times the others'. Unchecked, they would set the damping
# for all, and drown the rest in rounding. So no token counts for more than this many typical ones' size.
_LARGEST_SIZE = 8.0
_PANEL = 512


def capped_shares(vectors: Tensor, typical_sizes: float) -> Tensor:
    """For each token, the factor [tokens, 1] that holds its vector to so many times the median's size."""
    sizes = vectors.reshape(-1, vectors.shape[-1]).norm(dim=1, keepdim=True)
    limit = typical_sizes * sizes.median()
    return torch.where((sizes > limit) & (limit > 0), limit / sizes, 1.0)


class Hessian:
    """H = XᵀX, and with drift correction XᵀD for the D of `drift_width` that the matrix should make up."""

    def __init__(self, width: int, arithmetic: Arithmetic, drift_width: int = 0) -> None:
        self._arithmetic = arithmetic
        self._upper = torch.zeros(width, width, device=arithmetic.device)
        self._sums = [self._upper.new_zeros(0)]
        self.drift = self._upper.new_zeros(width, drift_width)
        self.different_tokens = 0

    def add(self, inputs: Tensor, drift: Tensor | None = None, most_shares: Tensor | None = None) -> None:
        inputs, arithmetic = inputs.reshape(-1, len(self._upper)), self._arithmetic
        self._sums.append(inputs.sum(1))
        shares = capped_shares(inputs, _LARGEST_SIZE).clamp_(max=1.0 if most_shares is None else most_shares)
        weighted = inputs * shares
        mean = weighted.mean(0)  # kept out of the 16-bit products, whose rounding it would magnify
        rows = weighted.sub_(mean).to(arithmetic.dtype)
        self._upper.addr_(mean, mean, alpha=len(rows))
        for start in range(0, rows.shape[1], _PANEL):  # H is symmetric, so half of it will do
            self._upper[start : start + _PANEL, start:] += rows[:, start : start + _PANEL].T @ rows[:, start:]
        if drift is not None:
            drift = drift.reshape(len(rows), -1) * shares
            self.drift.add_(rows.T @ drift.to(arithmetic.dtype)).addr_(mean, drift.sum(0))

    def finish(self, team: Team) -> "Hessian":
        """Sum over the workers, once every token is added."""
        self._upper, self.drift = team.sum(self._upper), team.sum(self.drift) if self.drift.numel() else self.drift
        self.different_tokens = int(team.total(len(torch.cat(self._sums).unique())))
        return self

    @property
    def is_empty(self) -> bool:
        return not self._upper.diagonal().any()

    @property
    def is_singular(self) -> bool:
        """Whether a channel is dead, or fewer different tokens were seen than there are channels."""
        return not self._upper.diagonal().all() or self.different_tokens < len(self._upper)

    def matrix(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)
