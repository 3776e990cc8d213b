"""What error feedback needs to know of a matrix's inputs, or of the gradients at its outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from roleq_cli.conversion.int8_kernels import add_rescaled, round_columns
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.team import Team
from roleq_cli.ternary.hadamard import hadamard
from roleq_cli.ternary.workers import runs

# The first token's activations can be a thousand times the others'. Unchecked, they would set the damping
# for all, and drown the rest in rounding. So no token counts for more than this many typical ones' size.
_LARGEST_SIZE = 8.0
_PANEL = 512


def capped_shares(vectors: Tensor, typical_sizes: float) -> Tensor:
    """For each token, the factor [tokens, 1] that holds its vector to so many times the median's size."""
    sizes = vectors.reshape(-1, vectors.shape[-1]).norm(dim=1, keepdim=True)
    limit = typical_sizes * sizes.median()
    return torch.where((sizes > limit) & (limit > 0), limit / sizes, 1.0)


def _mixed(square: Tensor, block: int) -> Tensor:
    return hadamard(hadamard(square, block).T, block)


@dataclass(frozen=True)
class _Centred:
    """Tokens' vectors in a narrow type, without their mean, which would magnify the rounding. Integers have steps."""

    rows: Tensor
    steps: Tensor | None
    mean: Tensor

    @staticmethod
    def of(vectors: Tensor, shares: Tensor, arithmetic: Arithmetic) -> _Centred:
        mean = shares[:, 0] @ vectors / len(vectors)
        if not arithmetic.int8:
            return _Centred(torch.addcmul(-mean, vectors, shares).to(arithmetic.dtype), None, mean)
        rows, steps = torch.empty(vectors.shape, dtype=torch.int8), torch.empty_like(mean)
        round_columns(vectors.contiguous().numpy(), shares[:, 0].numpy(), mean.numpy(), rows.numpy(), steps.numpy())
        return _Centred(rows, steps, mean)

    def add_product(self, own: slice, other: _Centred, first: int, totals: Tensor) -> None:
        """Some of these columns times the other's from `first` on, into that part of the totals."""
        left, right = self.rows[:, own].T, other.rows[:, first:]
        if self.steps is None or other.steps is None:
            totals[own, first:] += left @ right
        else:
            # `contiguous` would keep the strides of a single row, which _int_mm misreads.
            sums = torch._int_mm(left.clone(memory_format=torch.contiguous_format), right.contiguous())
            add_rescaled(sums.numpy(), self.steps[own].numpy(), other.steps[first:].numpy(), totals[own].numpy())


class Hessian:
    """H = XᵀX, and with drift correction XᵀD for the D of `drift_width` that the matrix should make up."""

    def __init__(self, width: int, arithmetic: Arithmetic, drift_width: int = 0) -> None:
        self._arithmetic = arithmetic
        self._upper = torch.zeros(width, width, device=arithmetic.device)
        self._sums = [self._upper.new_zeros(0)]
        self._means = [self._upper.new_zeros(width)]
        self.drift = self._upper.new_zeros(width, drift_width)
        self.different_tokens = 0

    def add(self, inputs: Tensor, drift: Tensor | None = None, most_shares: Tensor | None = None) -> None:
        inputs, arithmetic = inputs.reshape(-1, len(self._upper)), self._arithmetic
        self._sums.append(inputs.sum(1))
        shares = capped_shares(inputs, _LARGEST_SIZE).clamp_(max=1.0 if most_shares is None else most_shares)
        own = _Centred.of(inputs, shares, arithmetic)
        self._means.append(own.mean * len(inputs) ** 0.5)
        for panel in runs(len(self._upper), _PANEL):  # H is symmetric, so half of it will do
            own.add_product(panel, own, panel.start, self._upper)
        if drift is not None:
            other = _Centred.of(drift.reshape(len(inputs), -1), shares, arithmetic)
            own.add_product(slice(None), other, 0, self.drift)
            self.drift.addr_(own.mean, other.mean, alpha=len(inputs))

    def finish(self, team: Team) -> Hessian:
        """Sum over the workers, once every token is added."""
        means = torch.stack(self._means)
        self._upper.addmm_(means.T, means)
        self._upper, self.drift = team.sum(self._upper), team.sum(self.drift) if self.drift.numel() else self.drift
        self.different_tokens = len(team.joined(torch.cat(self._sums)).unique())
        return self

    @property
    def is_empty(self) -> bool:
        return not self._upper.diagonal().any()

    @property
    def is_singular(self) -> bool:
        """Whether a channel is dead, or fewer different tokens were seen than there are channels."""
        return not self._upper.diagonal().all() or self.different_tokens < len(self._upper)

    def matrix(self, ridge: float = 0.0, block: int = 0) -> Tensor:
        """With few tokens for each channel, much of how channels seem related is chance. So each channel's own
        energy is raised by `ridge` × channels / tokens of itself: before the Hadamard, if one of `block` mixed them.
        """
        whole = self._upper.clone()
        for panel in runs(len(whole), _PANEL):  # a panel is transposed within the cache
            rest = slice(panel.stop, None)
            whole[rest, panel] = whole[panel, rest].T
            whole[panel, panel] = whole[panel, panel].triu() + whole[panel, panel].triu(1).T
        share = ridge * len(whole) / max(self.different_tokens, 1)
        if not block:
            whole.diagonal().mul_(1 + share)
        elif share:
            for run in runs(len(whole), block):
                energies = _mixed(whole[run, run], block).diagonal()
                whole[run, run] += _mixed(energies.diag(), block) * share
        return whole
