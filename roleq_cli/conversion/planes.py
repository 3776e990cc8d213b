"""Choosing the units that get a second and a third plane, before error feedback rounds them."""

from bisect import bisect

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Site
from roleq_cli.conversion.budget import MOST_PLANES, Budget
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.output_plan import OutputPlan, PlaneUnits
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.sensitivity import measure_sensitivity
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Note

# On Gaussian units, each further plane leaves about this share of the error.
PLANE_NOISE = 0.162


def _random_scores(job: Job) -> Tensors:
    generator, shapes = job.generator("ranking"), {site: job.plan.units_and_length(site) for site in job.network.slots}
    return {site.path: torch.rand(units, generator=generator) * length for site, (units, length) in shapes.items()}


def allocate(plan: OutputPlan, scores: Tensors, budget: Budget) -> dict[Site, Tensor]:
    """How many planes each unit gets: the most worth per bit first, for as long as the budget lasts."""
    sites = plan.original.anatomy.sites
    sizes = [len(scores[site.path]) for site in sites]
    worth = torch.cat([scores[site.path].double() / plan.units_and_length(site)[1] for site in sites])
    # The sort is stable, so a unit's third plane never comes before its second.
    order = torch.cat((worth, worth * PLANE_NOISE)).argsort(descending=True, stable=True)

    def depths(taken: Tensor) -> dict[Site, Tensor]:
        return dict(zip(sites, (1 + (taken % len(worth)).bincount(minlength=len(worth))).split(sizes), strict=True))

    def affordable(wanted: Tensor) -> Tensor:
        def is_too_many(count: int) -> bool:
            return not budget.allows(plan, plane_units(depths(wanted[:count])))

        return wanted[: bisect(range(1, len(wanted) + 1), False, key=is_too_many)]

    # A plane's first unit also pays for its index and its place in the header. What is too little for that
    # goes to the planes that are begun.
    plane_of = torch.repeat_interleave(torch.tensor(sizes * 2))
    return depths(affordable(order[torch.isin(plane_of[order], plane_of[affordable(order)])]))


def plane_units(depths: dict[Site, Tensor]) -> PlaneUnits:
    return {site: tuple(int((d > plane).sum()) for plane in range(int(d.max()))) for site, d in depths.items()}


def choose_planes(job: Job, teacher: Teacher, text: Tensor, budget: Budget) -> dict[Site, Tensor]:
    """The number of planes of every unit."""
    plan = job.plan
    if job.recipe.runs(Stage.PLANES) and not budget.allows(plan, plan.full(MOST_PLANES)):
        scores = measure_sensitivity(job, teacher, text) if plan.ranks_units else _random_scores(job)
        return allocate(plan, scores, budget)
    planes = MOST_PLANES if job.recipe.runs(Stage.PLANES) else 1
    if planes > 1:
        job.progress(Note("all three planes are full, so the rest of the budget is not used."))
    return {site: torch.full((units[0],), planes) for site, units in plan.full(1).items()}
