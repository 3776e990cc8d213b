"""From the Hessians of matrices that share their inputs to their ternary layers."""

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Site
from roleq_cli.conversion.codes import Codes
from roleq_cli.conversion.feedback import Curvature, round_matrix
from roleq_cli.conversion.grid import round_to_grid
from roleq_cli.conversion.hessians import Hessian
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Ternary
from roleq_cli.conversion.planes import PLANE_NOISE
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.refit import refit_rows
from roleq_cli.conversion.sensitivity import output_hessian
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note
from roleq_cli.ternary.roles import Axis, Role

_MORE_DAMPING = 10.0
_ATTEMPTS = 4


def _noise(job: Job, site: Site, axis: Axis, weight: Tensor, depths: Tensor) -> Tensor | float:
    """How noisy each index of an axis will be. The quiet ones go last, where they make up for the others."""
    if not job.recipe.two_sided or job.plan.axis(site) is not axis:
        return 1.0
    return weight.square().sum(1 if axis is Axis.ROW else 0) * PLANE_NOISE ** depths.to(weight)


def _input_curvature(job: Job, site: Site, hessian: Hessian, noise: Tensor | float) -> Curvature | None:
    """None if no token reached the matrix."""
    if hessian.is_empty:
        return None
    matrix = hessian.matrix(job.recipe.ridge, job.network.slots[site].hadamard)
    for attempt in range(hessian.is_singular, _ATTEMPTS):
        if curvature := Curvature.of(matrix, job.recipe.damping * _MORE_DAMPING**attempt, noise):
            return curvature
    raise RoleqError(f"{job.original.source.label}: the inputs of {site.name!r} are not finite.")


def _codes(job: Job, site: Site, weight: Tensor, curvature: Curvature | None, depths: Tensor) -> Codes:
    recipe, axis, outputs = job.recipe, job.plan.axis(site), None
    inputs = curvature if recipe.runs(Stage.FEEDBACK) else None
    if not recipe.two_sided:
        rounding = round_matrix(weight, inputs, axis, depths)
    else:
        if job.plan.shapes_outputs(site):  # None again if no gradient reached it
            outputs = Curvature.of(
                output_hessian(job, site), recipe.damping, _noise(job, site, Axis.ROW, weight, depths)
            )
        rounding = round_to_grid(weight, inputs, outputs, axis, depths, job.plan.has_cross_scales(site))
    if curvature and not outputs and axis is Axis.ROW and recipe.runs(Stage.REFIT):
        rounding = refit_rows(weight, curvature.hessian, rounding)
    return Codes.of_planes(axis, depths.to(weight.device), rounding.trits, rounding.scales, rounding.cross)


def _own_codes(
    job: Job, sites: list[Site], hessian: Hessian, weights: dict[Site, Tensor], depths: dict[Site, Tensor]
) -> dict[Site, Codes]:
    floats, first = {site: weights[site].to(job.team.device).float() for site in sites}, sites[0]
    noise = _noise(job, first, Axis.COLUMN, floats[first], depths[first]) if first.role is Role.WRITER else 1.0
    curvature = _input_curvature(job, first, hessian, noise)
    if curvature and hessian.drift.numel():
        correction = curvature.solve(hessian.drift).T  # from a matrix's inputs to the drift that they predict
        # A reader's drift is that of its inputs, and a writer's that of its outputs.
        floats = {site: w + (w @ correction if site.role is Role.READER else correction) for site, w in floats.items()}
    return {site: _codes(job, site, weight, curvature, depths[site]) for site, weight in floats.items()}


def _from_owner(job: Job, site: Site, depths: Tensor, codes: Codes | None, index: int) -> Codes:
    if codes is None:
        axis, units, length = job.plan.axis(site), int(depths.sum()), job.plan.units_and_length(site)[1]
        trits = torch.empty((units, length) if axis is Axis.ROW else (length, units), dtype=torch.int8)
        codes = Codes(
            axis, depths, trits, torch.empty(units), torch.empty(length) if job.plan.has_cross_scales(site) else None
        )
    trits, scales = job.team.spread(codes.trits, index), job.team.spread(codes.scales, index)
    return Codes(
        codes.axis, depths, trits, scales, None if codes.cross is None else job.team.spread(codes.cross, index)
    )


def round_groups(
    job: Job, groups: dict[tuple[Site, ...], Hessian], weights: dict[Site, Tensor], depths: dict[Site, Tensor]
) -> None:
    """Put ternary layers in these matrices' slots. The workers sum the Hessians, and share the matrices out."""
    sites = [site for group in groups for site in group]
    for hessian in groups.values():
        if hessian.finish(job.team).is_empty:
            job.progress(Note("some matrices were reached by no calibration token, and get the data-free fit."))
        elif hessian.is_singular:
            job.progress(
                Note("some Hessians are singular (dead channels, or little or repeated text), and get more damping.")
            )
    codes: dict[Site, Codes] = {}
    for group, hessian in groups.items():
        if own := [site for site in group if job.team.owns(sites.index(site))]:
            codes |= _own_codes(job, own, hessian, weights, depths)
    for index, site in enumerate(sites):
        shared = _from_owner(job, site, depths[site], codes.get(site), index)
        job.network.slots[site].layer = Ternary(shared, job.network.arithmetic)
