"""The walk through the blocks, in which each matrix is rounded on the inputs of the model quantized so far.

The teacher's stream moves along with the student's. It gives each block's error, the targets of drift
correction, and at the end the final states that distillation learns from.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Branch, Half, Site
from roleq_cli.conversion.codes import Codes
from roleq_cli.conversion.feedback import Curvature, round_matrix
from roleq_cli.conversion.hessians import Hessian
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Ternary
from roleq_cli.conversion.network import Enough
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.refit import refit_rows
from roleq_cli.conversion.rotation import Teacher
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Step
from roleq_cli.ternary.roles import Axis, Role
from roleq_cli.ternary.workers import runs

BATCH_TOKENS = 2048
_MORE_DAMPING = 10.0
_ATTEMPTS = 4


def _curvature(job: Job, site: Site, hessian: Hessian) -> Curvature | None:
    """None if no token reached the matrix."""
    if hessian.is_empty:
        job.progress(Note("some matrices were reached by no calibration token, and get the data-free fit."))
        return None
    matrix = hessian.matrix()
    for attempt in range(hessian.is_singular, _ATTEMPTS):
        if attempt:
            job.progress(
                Note("some Hessians are singular (dead channels, or little or repeated text), and get more damping.")
            )
        if curvature := Curvature.of(matrix, job.recipe.damping * _MORE_DAMPING**attempt):
            return curvature
    raise RoleqError(f"{job.original.source.label}: the inputs of {site.name!r} are not finite.")


@dataclass(frozen=True)
class _Walk:
    """The streams are [windows, tokens, width], in the host's memory. The student's has the first windows."""

    job: Job
    depths: dict[Site, Tensor]
    teacher: Tensor
    student: Tensor

    def batches(self, stream: Tensor) -> Iterable[tuple[slice, Tensor]]:
        device = self.job.network.arithmetic.device
        return ((run, stream[run].to(device)) for run in runs(len(stream), max(BATCH_TOKENS // stream.shape[1], 1)))

    def advance(self, half: Half, stream: Tensor) -> None:
        for run, batch in self.batches(stream):
            stream[run] = self.job.network.advance(half, batch)

    def watch(self, half: Half, taps: dict[Site, Callable[[Tensor], object]]) -> None:
        """Run the student through a half for the sake of these matrices' inputs."""
        slots = self.job.network.slots
        for site, tap in taps.items():
            slots[site].tap = tap
        for _, batch in self.batches(self.student):
            with suppress(Enough):
                self.job.network.advance(half, batch)
        for site in taps:
            slots[site].tap = None

    def hessian(self, site: Site) -> Hessian:
        return Hessian(site.shape[1], self.job.network.arithmetic)

    def round(self, sites: tuple[Site, ...], hessian: Hessian, weights: dict[Site, Tensor]) -> None:
        """Put ternary layers in the slots of matrices that share their inputs."""
        job, recipe, arithmetic = self.job, self.job.recipe, self.job.network.arithmetic
        curvature = _curvature(job, sites[0], hessian)
        correction = curvature.solve(hessian.drift).T if curvature and hessian.drift is not None else None
        for site in sites:
            weight, axis, depths = weights[site].to(arithmetic.device).float(), job.plan.axis(site), self.depths[site]
            if correction is not None:  # a reader's drift is that of its inputs, a writer's that of its outputs
                weight = weight + (weight @ correction if site.role is Role.READER else correction)
            rounding = round_matrix(
                weight, curvature if recipe.runs(Stage.FEEDBACK) else None, axis, depths, recipe.cross_scales
            )
            if curvature and axis is Axis.ROW and recipe.runs(Stage.REFIT):
                rounding = refit_rows(weight, curvature.hessian, rounding)
            codes = Codes.of_planes(axis, depths.to(arithmetic.device), rounding.trits, rounding.scales, rounding.cross)
            job.network.slots[site].layer = Ternary(codes, arithmetic)

    def round_mixture(self, half: Half, weights: dict[Site, Tensor]) -> None:
        """The teacher sends other tokens to an expert than the student does, so no drift is corrected."""
        self.advance(half, self.teacher)
        for groups in ([branch.readers for branch in half.branches], [(branch.writer,) for branch in half.branches]):
            hessians = {sites: self.hessian(sites[0]) for sites in groups}
            self.watch(half, {sites[0]: hessian.add for sites, hessian in hessians.items()})
            for sites in groups:
                self.round(sites, hessians.pop(sites), weights)
        self.advance(half, self.student)

    def round_branch(self, half: Half, branch: Branch, weights: dict[Site, Tensor]) -> None:
        network, corrects = self.job.network, self.job.recipe.drift_correction
        hessian = self.hessian(branch.readers[0])
        for run, batch in self.batches(self.student):
            inputs = network.normed(half, batch)
            hessian.add(inputs, network.normed(half, self.teacher[run].to(batch.device)) - inputs if corrects else None)
        self.advance(half, self.teacher)
        self.round(branch.readers, hessian, weights)

        hessian, slot, kept = self.hessian(branch.writer), network.slots[branch.writer], []
        batches = iter(self.batches(self.student))

        def tap(inputs: Tensor) -> None:
            (run, batch), drift = next(batches), None
            if corrects and not half.output_norm:
                drift = self.teacher[run].to(batch.device) - network.added(half, batch, slot.product(inputs))
            hessian.add(inputs, drift)
            kept.append(inputs.to("cpu", torch.bfloat16))  # saves running the half again
            raise Enough

        self.watch(half, {branch.writer: tap})
        self.round((branch.writer,), hessian, weights)
        for (run, batch), inputs in zip(self.batches(self.student), kept, strict=True):
            self.student[run] = network.added(half, batch, slot.product(inputs.to(batch.device).float()))

    def error(self) -> float:
        """The mean over tokens of the student's relative squared error."""
        pairs = zip(self.student, self.teacher, strict=False)
        errors = [((ours - theirs).square().sum(1) / theirs.square().sum(1)).nanmean() for ours, theirs in pairs]
        return float(torch.stack(errors).mean())


def load_codes(job: Job, half: Half) -> None:
    tensors = job.work.load(f"codes.{half.module}")
    for site in half.sites:
        codes = Codes.of_tensors(tensors, site.path, job.plan.axis(site), site.shape)
        job.network.slots[site].layer = Ternary(codes, job.network.arithmetic)


def _entered(job: Job, text: Tensor) -> Tensor:
    return torch.cat([job.network.enter(window[None]).cpu() for window in text])


def _walk(job: Job, teacher: Teacher, text: Tensor, calibrating: int, depths: dict[Site, Tensor]) -> Tensor:
    network, work, halves = job.network, job.work, job.original.anatomy.halves
    if work.has("streams"):
        state = {name: tensor.clone() for name, tensor in work.load("streams").items()}
    else:
        state = {"student": _entered(job, text[:calibrating]), "done": torch.tensor(0)}
        with network.embedding_as(teacher.ends()[0]):
            state["teacher"] = _entered(job, text)
    walk = _Walk(job, depths, state["teacher"], state["student"])
    for half in halves[int(state["done"]) :]:
        job.progress(Step("quantizing blocks", int(state["done"]), len(halves)))
        weights = teacher.weights(half)
        with network.holding(weights):
            if half.is_mixture:
                walk.round_mixture(half, weights)
            else:
                walk.round_branch(half, half.branches[0], weights)
        parts = [network.slots[site].codes().tensors(site.path) for site in half.sites]
        work.save(f"codes.{half.module}", {name: tensor for part in parts for name, tensor in part.items()})
        for site in half.sites:
            network.slots[site].layer = torch.nn.Identity()
        state["done"] += 1
        work.save_now_and_then("streams", lambda: state, last=False)
        if not half.is_attention:
            detail = f"block {half.block + 1} of {len(halves) // 2}, error {walk.error():.4f}"
            job.progress(Step("quantizing blocks", int(state["done"]), len(halves), detail))
    return torch.cat(
        [network.leave(batch).to("cpu", job.original.working_dtype) for _, batch in walk.batches(walk.teacher)]
    )


def quantize_blocks(job: Job, teacher: Teacher, text: Tensor, calibrating: int, depths: dict[Site, Tensor]) -> Tensor:
    """Fill every slot with a ternary layer, fitted on the first `calibrating` windows of the text.

    Gives the teacher's final states for all the windows.
    """
    states = job.work.once("teacher", lambda: {"states": _walk(job, teacher, text, calibrating, depths)})["states"]
    for half in job.original.anatomy.halves:
        load_codes(job, half)
    return states
