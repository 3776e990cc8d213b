"""How much the model's loss minds an error in each matrix's outputs, from one backward pass of the teacher.

The pass goes a half-block at a time, so that only one half's weights and statistics are ever on the device.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.conversion.feedback import Curvature
from roleq_cli.conversion.hessians import Hessian
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.recipes import Ranking, Stage
from roleq_cli.conversion.rotation import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import counter
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.roles import Axis

LOGIT_ROWS = 128  # tokens whose logits are held at once
_TOKENS_PER_INPUT = 3  # with fewer, inputs seem more alike than they are, so only a sample of them is looked at


def backward_through_head(states: Tensor, gradient_of: Callable[[Tensor, slice], Tensor]) -> None:
    """Backpropagate from final states [tokens, width], given the gradient for a few of them at a time."""
    rows = [slice(start, start + LOGIT_ROWS) for start in range(0, len(states), LOGIT_ROWS)]
    states.backward(torch.cat([gradient_of(states[run].detach().requires_grad_(), run) for run in rows]))


def _share_left(hessian: Hessian | None, damping: float, ridge: float = 0.0) -> float:
    """About how much of the loss error feedback along this side leaves: the mean pivot over the mean diagonal."""
    if hessian is None or not (curvature := Curvature.of(hessian.matrix(ridge), damping)):
        return 1.0
    return float(curvature.factor.diagonal().square().mean() / curvature.hessian.diagonal().mean())


class _Statistics:
    """One matrix's diagonal Fisher information F, and those of its Hessians that the recipe uses."""

    def __init__(self, job: Job, site: Site) -> None:
        self._job, self._site, arithmetic = job, site, job.network.arithmetic
        self.information = torch.zeros(site.shape, device=arithmetic.device)
        self.outputs = Hessian(site.shape[0], arithmetic) if job.plan.shapes_outputs(site) else None
        self.inputs, recipe = None, job.recipe
        if recipe.ranking is Ranking.AFTER_FEEDBACK and recipe.runs(Stage.FEEDBACK) and recipe.runs(Stage.PLANES):
            self._stride = -(-site.shape[1] * _TOKENS_PER_INPUT // (recipe.ranking_windows * recipe.window))
            self.inputs = Hessian(len(range(0, site.shape[1], self._stride)), arithmetic)

    def watch(self, layer: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> None:
        outputs.register_hook(partial(self._add, arguments[0].detach()))

    def _add(self, inputs: Tensor, gradient: Tensor) -> None:
        squares = torch.ones_like(gradient) if self._job.recipe.ranking is Ranking.HESSIAN else gradient.square()
        self.information += self._job.network.arithmetic.product(squares.T, inputs.square())
        if self.outputs:
            self.outputs.add(gradient * inputs.norm(dim=1, keepdim=True))
        if self.inputs:
            self.inputs.add(inputs[:, :: self._stride])

    def finish(self) -> None:
        """Sum over the workers."""
        self.information = self._job.team.sum(self.information)
        for hessian in filter(None, (self.inputs, self.outputs)):
            hessian.finish(self._job.team)

    def scores(self, weight: Tensor) -> Tensor:
        """Σ F_i δ_i² for each unit, with δ the error of its data-free fit."""
        axis, threads = self._job.plan.axis(self._site), torch.get_num_threads()
        role = "reader" if axis is Axis.ROW else "writer"
        fitted = torch.from_numpy(fit(weight, role, scale_dtype="bfloat16", threads=threads).dense())
        errors = fitted.to(self.information.device).sub_(weight.to(self.information.device)).square_()
        if self.inputs:
            recipe = self._job.recipe
            errors *= _share_left(self.inputs, recipe.damping) * _share_left(self.outputs, recipe.damping, recipe.ridge)
        return errors.mul_(self.information).sum(1 if axis is Axis.ROW else 0).cpu()


def _final_gradient(job: Job, stream: Tensor, window: Tensor) -> Tensor:
    network = job.network
    stream, labels = stream.detach().requires_grad_(), window[1:].to(network.arithmetic.device)

    def gradient_of(states: Tensor, run: slice) -> Tensor:
        return torch.autograd.grad(cross_entropy(network.logits(states), labels[run], reduction="sum"), states)[0]

    with torch.enable_grad():
        backward_through_head(network.leave(stream)[:-1], gradient_of)
    assert stream.grad is not None
    return stream.grad.cpu()


def _entering(job: Job, half: Half) -> str:
    return f"entering.{half.module}.{job.team.rank}"


def _backward(job: Job, teacher: Teacher, half: Half, gradients: list[Tensor]) -> Tensors:
    """Carry the gradients back through a half, in place. Gives its units' scores, and saves its Hessians."""
    network, weights, device = job.network, teacher.weights(half), job.network.arithmetic.device
    statistics = {site: _Statistics(job, site) for site in half.sites}
    with network.holding(weights), torch.enable_grad():
        for site in half.sites:
            network.slots[site].layer.register_forward_hook(statistics[site].watch)
        streams = job.work.load(_entering(job, half))
        for index, gradient in enumerate(gradients):
            stream = streams[str(index)].to(device, torch.float32, copy=True).requires_grad_()
            gradient[:] = torch.autograd.grad(network.advance(half, stream)[0], stream, gradient.to(device))[0][0]
    for site, own in statistics.items():
        own.finish()
        if own.outputs:
            job.work.save_common(f"outputs.{site.path}", {"hessian": own.outputs.matrix(job.recipe.ridge).bfloat16()})
    return {site.path: own.scores(weights[site]) for site, own in statistics.items()}


def _measure(job: Job, teacher: Teacher, text: Tensor) -> Tensors:
    network, halves = job.network, job.original.anatomy.halves
    scores: Tensors = {}
    advance = counter(job.progress, "measuring sensitivity", 4 * len(halves))
    streams = [network.enter(window[None]) for window in text]
    for half in halves:
        saved = {str(index): stream.to(job.original.working_dtype) for index, stream in enumerate(streams)}
        job.work.save(_entering(job, half), saved)
        with network.holding(teacher.weights(half)):
            streams = [network.advance(half, stream) for stream in streams]
        advance(1)
    of_head = Hessian(job.original.anatomy.width, network.arithmetic)
    for stream in streams:
        of_head.add(network.leave(stream))
    job.work.save_common("head", {"hessian": of_head.finish(job.team).matrix()})
    gradients = [_final_gradient(job, stream[0], window) for stream, window in zip(streams, text, strict=True)]
    for half in reversed(halves):
        scores |= _backward(job, teacher, half, gradients)
        job.work.discard(_entering(job, half))
        advance(3)
    return scores


def measure_sensitivity(job: Job, teacher: Teacher, text: Tensor) -> Tensors:
    """For each matrix's path, how much loss each of its units would cause with one plane. Saves the Hessians."""
    if not job.work.has("scores"):
        job.work.save_common("scores", _measure(job, teacher, job.team.share(text[: job.recipe.ranking_windows])))
    return job.work.load("scores")


def output_hessian(job: Job, site: Site) -> Tensor:
    return job.work.load(f"outputs.{site.path}")["hessian"].to(job.team.device).float()


def head_hessian(job: Job) -> Tensor:
    """That of the head's inputs."""
    return job.work.load("head")["hessian"].to(job.team.device, copy=True)
