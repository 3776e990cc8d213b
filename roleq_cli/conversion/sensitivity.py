"""How much the model's loss minds an error in each matrix's outputs, from one backward pass of the teacher.

The pass goes a half-block at a time, so that only one half's weights and statistics are ever on the device.
"""

from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.conversion.divergence import backward_through_head
from roleq_cli.conversion.feedback import Curvature
from roleq_cli.conversion.hessians import Hessian
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.recipes import Ranking, Stage
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import counter
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.roles import Axis

_TOKENS_PER_INPUT = 3  # with fewer, inputs seem more alike than they are, so only a sample of them is looked at


def _share_left(hessian: Tensor | None, damping: float) -> float:
    """About how much of the loss error feedback along this side leaves: the mean pivot over the mean diagonal."""
    if hessian is None or not (curvature := Curvature.of(hessian, damping)):
        return 1.0
    return float(curvature.factor.diagonal().square().mean() / curvature.hessian.diagonal().mean())


class _Inputs:
    """What the matrices that have the same inputs know of them."""

    def __init__(self, job: Job, width: int) -> None:
        self._job, recipe = job, job.recipe
        self._stride = -(-width * _TOKENS_PER_INPUT // (recipe.ranking_windows * recipe.window))
        self._hessian = Hessian(len(range(0, width, self._stride)), job.network.arithmetic)

    def watch(self, layer: nn.Module, arguments: tuple[Tensor]) -> None:
        self._hessian.add(arguments[0].detach()[:, :: self._stride])

    @cached_property
    def share_left(self) -> float:
        return _share_left(self._hessian.finish(self._job.team).matrix(), self._job.recipe.damping)


class _Statistics:
    """One matrix's diagonal Fisher information F and the Hessian of its outputs, as far as the plan uses them."""

    def __init__(self, job: Job, site: Site) -> None:
        self._job, self._site, arithmetic = job, site, job.network.arithmetic
        self._information = torch.zeros(site.shape if job.plan.ranks_units else 0, device=arithmetic.device)
        self._outputs = Hessian(site.shape[0], arithmetic) if job.plan.shapes_outputs(site) else None

    def watch(self, layer: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> None:
        outputs.register_hook(partial(self._add, arguments[0].detach()))

    def _add(self, inputs: Tensor, gradient: Tensor) -> None:
        if self._job.plan.ranks_units:
            squares = torch.ones_like(gradient) if self._job.recipe.ranking is Ranking.HESSIAN else gradient.square()
            self._information += self._job.network.arithmetic.product(squares.T, inputs.square())
        if self._outputs:
            self._outputs.add(gradient * inputs.norm(dim=1, keepdim=True))

    def output_hessian(self) -> Tensor | None:
        """Summed over the workers, so each calls it once."""
        return self._outputs.finish(self._job.team).matrix(self._job.recipe.ridge) if self._outputs else None

    def scores(self, weight: Tensor) -> Tensor:
        """Σ F_i δ_i² for each unit, with δ the error of its data-free fit."""
        axis, information = self._job.plan.axis(self._site), self._job.team.sum(self._information)
        role = "reader" if axis is Axis.ROW else "writer"
        fitted = torch.from_numpy(fit(weight, role, scale_dtype="bfloat16", threads=torch.get_num_threads()).dense())
        errors = fitted.to(information.device).sub_(weight.to(information.device)).square_()
        return errors.mul_(information).sum(1 if axis is Axis.ROW else 0).cpu()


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
    inputs: dict[Site, _Inputs] = {}
    with network.holding(weights), torch.enable_grad():
        if job.plan.ranks_units and job.recipe.ranking is Ranking.AFTER_FEEDBACK and job.recipe.runs(Stage.FEEDBACK):
            for group in (sites for branch in half.branches for sites in (branch.readers, (branch.writer,))):
                inputs |= dict.fromkeys(group, _Inputs(job, group[0].shape[1]))
                network.slots[group[0]].layer.register_forward_pre_hook(inputs[group[0]].watch)
        for site in half.sites:
            network.slots[site].layer.register_forward_hook(statistics[site].watch)
        streams = job.work.load(_entering(job, half))
        for index, gradient in enumerate(gradients):
            stream = streams[str(index)].to(device, torch.float32, copy=True).requires_grad_()
            gradient[:] = torch.autograd.grad(network.advance(half, stream)[0], stream, gradient.to(device))[0][0]
    scores = {}
    for site, own in statistics.items():
        if (outputs := own.output_hessian()) is not None:
            job.work.save_common(f"outputs.{site.path}", {"hessian": outputs.bfloat16()})
        if job.plan.ranks_units:
            left = inputs[site].share_left * _share_left(outputs, job.recipe.damping) if inputs else 1.0
            scores[site.path] = own.scores(weights[site]) * left
    return scores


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
    if job.plan.shapes_head:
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
