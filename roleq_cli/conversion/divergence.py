"""KL(teacher ‖ student) and its gradient, without ever holding a window's logits whole."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Dense
from roleq_cli.errors import RoleqError
from roleq_cli.ternary.workers import runs

_LOGIT_ROWS = 128  # tokens whose logits are held at once


def backward_through_head(states: Tensor, gradient_of: Callable[[Tensor, slice], Tensor]) -> None:
    """Backpropagate from final states [tokens, width], given the gradient for a few of them at a time."""
    rows = runs(len(states), _LOGIT_ROWS)
    states.backward(torch.cat([gradient_of(states[run].detach().requires_grad_(), run) for run in rows]))


@dataclass(frozen=True)
class Lessons:
    """Windows of text with the teacher's final states, which its head turns into what is to be learned."""

    text: Tensor
    states: list[Tensor]
    head: Dense

    def __getitem__(self, windows: slice) -> Lessons:
        return Lessons(self.text[windows], self.states[windows], self.head)


def _divergence(job: Job, lessons: Lessons, window: int, weight: float | None) -> float:
    """A window's mean divergence. With a weight, that multiple of its gradient is added to the parameters'."""
    network, parts = job.network, []
    targets = lessons.states[window].to(network.arithmetic.device)

    def gradient_of(states: Tensor, run: slice) -> Tensor:
        logits = network.logits(states)
        with torch.no_grad():
            wanted, got = network.logits(targets[run], lessons.head).log_softmax(1), logits.log_softmax(1)
            chances = wanted.exp()
            parts.append(torch.dot(chances.flatten(), wanted.sub_(got).flatten()))
            slopes = got.exp_().sub_(chances)
        return torch.autograd.grad(logits, states, slopes)[0] * (weight / len(targets)) if weight else states

    with torch.set_grad_enabled(weight is not None):
        states = network.final_states(network.enter(lessons.text[window, None]))[0]
        if weight:
            backward_through_head(states, gradient_of)
        else:
            for run in runs(len(states), _LOGIT_ROWS):
                gradient_of(states[run], run)
    divergence = torch.stack(parts).sum() / len(targets)
    if not divergence.isfinite():
        raise RoleqError(f"{job.original.source.label}: its outputs are not finite.")
    return float(divergence)


def mean_divergence(job: Job, lessons: Lessons) -> float:
    total = sum(_divergence(job, lessons, window, None) for window in job.team.share(range(len(lessons.text))))
    return max(job.team.total(total) / len(lessons.text), 0.0)


def add_gradients(job: Job, lessons: Lessons, windows: list[int], parameters: list[nn.Parameter]) -> float:
    """Give the parameters the gradient of the windows' mean divergence, which is returned. Workers share them."""
    own = sum(_divergence(job, lessons, window, 1 / len(windows)) for window in job.team.share(windows))
    # An expert that no token reaches has no gradient.
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    totals = job.team.sum(torch.cat(gradients)).split([len(gradient) for gradient in gradients])
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total
    return job.team.total(own) / len(windows)
