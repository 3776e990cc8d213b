"""Stage 4, which runs before error feedback: choose the units that get a second and a third plane.

A unit's score is Σ F_i δ_i², with F the diagonal Fisher information and δ the error of its data-free fit.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from roleq_cli.checkpoint.anatomy import Site
from roleq_cli.conversion.budget import MOST_PLANES, Budget
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Dense
from roleq_cli.conversion.output_plan import OutputPlan, PlaneUnits
from roleq_cli.conversion.recipes import Ranking, Stage
from roleq_cli.conversion.rotation import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Note, counter
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.roles import Axis

# On Gaussian units, a third plane removes this much error for each part that the second does.
_THIRD_PLANE_WORTH = 0.162
LOGIT_ROWS = 128  # tokens whose logits are held at once


def backward_through_head(states: Tensor, gradient_of: Callable[[Tensor, slice], Tensor]) -> None:
    """Backpropagate from final states [tokens, width], given the gradient for a few of them at a time."""
    rows = [slice(start, start + LOGIT_ROWS) for start in range(0, len(states), LOGIT_ROWS)]
    states.backward(torch.cat([gradient_of(states[run].detach().requires_grad_(), run) for run in rows]))


def _add_scores(job: Job, site: Site, weight: Tensor, scores: Tensor, inputs: Tensor, gradient: Tensor) -> None:
    fitted = fit(weight, site.role, axis=job.recipe.axis, scale_dtype="bfloat16", threads=torch.get_num_threads())
    errors = torch.from_numpy(fitted.dense()).to(weight.device).sub_(weight).square_()
    squares = gradient.square() if job.recipe.ranking is Ranking.FISHER else torch.ones_like(gradient)
    information = job.network.arithmetic.product(squares.T, inputs.square())
    scores += information.mul_(errors).sum(1 if job.plan.axis(site) is Axis.ROW else 0).cpu()


def unit_scores(job: Job, teacher: Teacher, text: Tensor) -> Tensors:
    """Each weight's Fisher information is reduced to its unit's score during the backward pass."""
    network, generator = job.network, job.generator("ranking")
    scores = {site: torch.zeros(job.plan.units_and_length(site)[0]) for site in network.slots}
    if job.recipe.ranking is Ranking.RANDOM:
        return {
            site.path: score.uniform_(generator=generator) * job.plan.units_and_length(site)[1]
            for site, score in scores.items()
        }

    def watch(site: Site, layer: Dense, arguments: tuple[Tensor], outputs: Tensor) -> None:
        inputs = [arguments[0].detach().bfloat16()]  # handed over, so that it is freed as the pass goes by
        outputs.register_hook(
            lambda gradient: _add_scores(job, site, layer.weight, scores[site], inputs.pop(), gradient)
        )

    def gradient_of(labels: Tensor, states: Tensor, run: slice) -> Tensor:
        return torch.autograd.grad(cross_entropy(network.logits(states), labels[run], reduction="sum"), states)[0]

    windows = text[: job.recipe.ranking_windows].to(network.arithmetic.device)
    advance = counter(job.progress, "ranking units", len(windows))
    with network.holding(teacher.weights(*job.original.anatomy.halves)), torch.enable_grad():
        for site, slot in network.slots.items():
            slot.layer.register_forward_hook(partial(watch, site))
        for window in windows:
            states = network.final_states(network.enter(window[None]).requires_grad_())
            backward_through_head(states[0, :-1], partial(gradient_of, window[1:]))
            advance(1)
    return {site.path: score for site, score in scores.items()}


def allocate(plan: OutputPlan, scores: Tensors, budget: Budget) -> dict[Site, Tensor]:
    """How many planes each unit gets: the most worth per bit first, for as long as the budget lasts."""
    sites = plan.original.anatomy.sites
    sizes = [len(scores[site.path]) for site in sites]
    worth = torch.cat([scores[site.path].double() / plan.units_and_length(site)[1] for site in sites])
    # The sort is stable, so a unit's third plane never comes before its second.
    order = torch.cat((worth, worth * _THIRD_PLANE_WORTH)).argsort(descending=True, stable=True) % len(worth)

    def depths(taken: int) -> dict[Site, Tensor]:
        return dict(zip(sites, (1 + order[:taken].bincount(minlength=len(worth))).split(sizes), strict=True))

    def is_affordable(taken: int) -> bool:
        return budget.allows(plan, plane_units(depths(taken)))

    low, high = 0, len(order)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if is_affordable(middle) else (low, middle - 1)
    return depths(low)


def plane_units(depths: dict[Site, Tensor]) -> PlaneUnits:
    return {site: tuple(int((d > plane).sum()) for plane in range(int(d.max()))) for site, d in depths.items()}


def choose_planes(job: Job, teacher: Teacher, text: Tensor, budget: Budget) -> dict[Site, Tensor]:
    """The number of planes of every unit."""
    plan = job.plan
    if job.recipe.runs(Stage.PLANES) and not budget.allows(plan, plan.full(MOST_PLANES)):
        return allocate(plan, job.work.once("scores", lambda: unit_scores(job, teacher, text)), budget)
    planes = MOST_PLANES if job.recipe.runs(Stage.PLANES) else 1
    if planes > 1:
        job.progress(Note("all three planes are full, so the rest of the budget is not used."))
    return {site: torch.full((units[0],), planes) for site, units in plan.full(1).items()}
