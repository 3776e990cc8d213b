"""The walk through the blocks, in which each matrix is rounded on the inputs of the model quantized so far.

The teacher's stream moves along with the student's. It gives each block's error, the targets of drift
correction, and at the end the final states that distillation learns from.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Branch, Half, Site
from roleq_cli.conversion.codes import Codes
from roleq_cli.conversion.hessians import Hessian, capped_shares
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Ternary
from roleq_cli.conversion.network import Enough
from roleq_cli.conversion.rounding import round_groups
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Step
from roleq_cli.ternary.workers import runs

BATCH_WINDOWS = 4
# Norms make only a token's relative error matter, and the first token's stream can be a hundred times the others'.
_LARGEST_STREAM = 16.0
_LARGEST_DRIFT = 4.0


def _drift_shares(before: Tensor, after: Tensor, drift: Tensor) -> Tensor:
    """Without them, a few tokens' drift would swamp what a writer learns of all the others'."""
    of_streams = torch.minimum(capped_shares(before, _LARGEST_STREAM), capped_shares(after, _LARGEST_STREAM))
    return torch.minimum(of_streams, capped_shares(drift, _LARGEST_DRIFT))


@dataclass(frozen=True)
class _Walk:
    """Streams are batches [sequences, tokens, width]. The student has the teacher's first."""

    job: Job
    depths: dict[Site, Tensor]
    teacher: list[Tensor]
    student: list[Tensor]

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.job.team.device
        return ((ours.to(device), theirs.to(device)) for ours, theirs in zip(self.student, self.teacher, strict=False))

    def advance(self, half: Half, stream: list[Tensor]) -> None:
        for batch in stream:
            batch[:] = self.job.network.advance(half, batch.to(self.job.team.device))

    def watch(self, half: Half, taps: dict[Site, Callable[[Tensor], object]]) -> None:
        """Run the student through a half for the sake of these matrices' inputs."""
        slots = self.job.network.slots
        for site, tap in taps.items():
            slots[site].tap = tap
        for batch in self.student:
            with suppress(Enough):
                self.job.network.advance(half, batch.to(self.job.team.device))
        for site in taps:
            slots[site].tap = None

    def hessian(self, site: Site, corrects: bool = False) -> Hessian:
        return Hessian(site.shape[1], self.job.network.arithmetic, corrects * self.job.original.anatomy.width)

    def round_mixture(self, half: Half, weights: dict[Site, Tensor]) -> None:
        """The teacher sends other tokens to an expert than the student does, so no drift is corrected."""
        self.advance(half, self.teacher)
        for groups in ([branch.readers for branch in half.branches], [(branch.writer,) for branch in half.branches]):
            hessians = {sites: self.hessian(sites[0]) for sites in groups}
            self.watch(half, {sites[0]: hessian.add for sites, hessian in hessians.items()})
            round_groups(self.job, hessians, weights, self.depths)
        self.advance(half, self.student)

    def round_readers(self, half: Half, branch: Branch, weights: dict[Site, Tensor]) -> None:
        network, corrects = self.job.network, self.job.recipe.drift_correction
        hessian = self.hessian(branch.readers[0], corrects)
        for ours, theirs in self.pairs():
            inputs = network.normed(half, ours)
            hessian.add(inputs, network.normed(half, theirs) - inputs if corrects else None)
        self.advance(half, self.teacher)
        round_groups(self.job, {branch.readers: hessian}, weights, self.depths)

    def round_writer(self, half: Half, branch: Branch, weights: dict[Site, Tensor]) -> None:
        network, corrects = self.job.network, self.job.recipe.drift_correction and not half.output_norm
        hessian, slot, pairs, kept = (
            self.hessian(branch.writer, corrects),
            network.slots[branch.writer],
            self.pairs(),
            [],
        )

        def tap(inputs: Tensor) -> None:
            if corrects:
                ours, theirs = next(pairs)
                drift = theirs - network.added(half, ours, slot.product(inputs))
                hessian.add(inputs, drift, _drift_shares(ours, theirs, drift))
            else:
                hessian.add(inputs)
            kept.append(inputs.to(network.arithmetic.stream_device, torch.bfloat16))  # saves running the half again
            raise Enough

        self.watch(half, {branch.writer: tap})
        round_groups(self.job, {(branch.writer,): hessian}, weights, self.depths)
        for batch, inputs in zip(self.student, kept, strict=True):
            device = self.job.team.device
            batch[:] = network.added(half, batch.to(device), slot.product(inputs.to(device).float()))

    def error(self) -> float:
        """The student's relative squared error at a typical token. One false huge activation would swamp a mean."""
        errors = [
            ((ours - theirs).square().sum(2) / theirs.square().sum(2)).nanmedian() for ours, theirs in self.pairs()
        ]
        return self.job.team.total(float(sum(errors))) / self.job.team.total(len(errors))


def load_codes(job: Job, half: Half) -> None:
    tensors = job.work.load(f"codes.{half.module}")
    for site in half.sites:
        codes = Codes.of_tensors(tensors, site.path, job.plan.axis(site), site.shape)
        job.network.slots[site].layer = Ternary(codes, job.network.arithmetic)


def _walk(
    job: Job, teacher: Teacher, batches: dict[str, Tensor], calibrating: int, depths: dict[Site, Tensor]
) -> Tensors:
    """The teacher's final states for this worker's batches, of which the student has the first `calibrating`."""
    network, work, team, halves = job.network, job.work, job.team, job.original.anatomy.halves
    names, done, home = team.share(list(batches)), 0, network.arithmetic.stream_device
    own = team.share(list(batches)[:calibrating])
    if work.has("streams"):
        streams = {name: part.to(home, copy=True) for name, part in work.load_part("streams", team.rank).items()}
        done = int(streams.pop("done"))
    else:
        streams = {f"student.{name}": network.enter(batches[name]).to(home) for name in own}
        with network.embedding_as(teacher.ends()[0]):
            streams |= {name: network.enter(batches[name]).to(home) for name in names}
    walk = _Walk(job, depths, [streams[name] for name in names], [streams[f"student.{name}"] for name in own])
    for half in halves[done:]:
        job.progress(Step("quantizing blocks", done, len(halves)))
        weights = teacher.weights(half)
        with network.holding(weights):
            if half.is_mixture:
                walk.round_mixture(half, weights)
            else:
                walk.round_readers(half, half.branches[0], weights)
                walk.round_writer(half, half.branches[0], weights)
        parts = [network.slots[site].codes().tensors(site.path) for site in half.sites]
        work.save_common(f"codes.{half.module}", {name: tensor for part in parts for name, tensor in part.items()})
        for site in half.sites:
            network.slots[site].layer = torch.nn.Identity()
        done += 1
        if work.is_time_to_save():
            work.save_parts("streams", done, streams | {"done": torch.tensor(done)})
        if not half.is_attention:
            detail = f"block {half.block + 1} of {len(halves) // 2}, error {walk.error():.4f}"
            job.progress(Step("quantizing blocks", done, len(halves), detail))
    return {name: network.leave(streams[name].to(team.device)).to("cpu", job.original.working_dtype) for name in names}


def quantize_blocks(
    job: Job, teacher: Teacher, text: Tensor, calibrating: int, openings: list[Tensor], depths: dict[Site, Tensor]
) -> list[Tensor]:
    """Fill every slot with a ternary layer, fitted on the openings and the first `calibrating` windows of the text.

    Gives the teacher's final states for each window.
    """
    first, rest = ([part[run] for run in runs(len(part), BATCH_WINDOWS)] for part in text.tensor_split([calibrating]))
    batches, work = {str(index): batch for index, batch in enumerate((*openings, *first, *rest))}, job.work
    if not work.has("teacher"):
        work.save_parts("teacher", 0, _walk(job, teacher, batches, len(openings) + len(first), depths))
    for half in job.original.anatomy.halves:
        load_codes(job, half)
    states = {name: batch for rank in range(job.team.size) for name, batch in work.load_part("teacher", rank).items()}
    return [window for name in list(batches)[len(openings) :] for window in states[name]]
