"""With the trits frozen, train the log-scales and norm gains on KL(teacher ‖ student)."""

import torch
from torch import Tensor, nn

from roleq_cli.conversion.divergence import Lessons, add_gradients, mean_divergence
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.recipes import Recipe
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Step

_WARM_UP_SHARE = 0.05
_BETAS = (0.9, 0.99)
_KEPT_SHARES = (1.0, 0.5)


def _parameters(job: Job) -> list[dict[str, object]]:
    """Scales move by ratios, so each norm's gains move in proportion to their size too."""
    network, offset = job.network, job.original.anatomy.architecture.gain_offset
    scales = [p for slot in network.slots.values() for p in slot.layer.parameters() if p.requires_grad]
    gains = [p.requires_grad_() for path, p in network.small.items() if p.ndim == 1 and path.endswith(".weight")]
    return [
        {"params": scales, "size": 1.0},
        *({"params": [g], "size": float((g + offset).abs().median())} for g in gains),
    ]


def _rate(recipe: Recipe, divergence: float) -> float:
    """The scales lie about the root of the divergence from their best, and larger steps only add noise."""
    if not recipe.full_rate_divergence:
        return recipe.rate
    return recipe.rate * min(divergence / recipe.full_rate_divergence, 1.0) ** 0.5


def _keep_what_helps(job: Job, held_out: Lessons, starts: dict[nn.Parameter, Tensor], divergence: float) -> None:
    """Part of each change is noise, and for a student that starts near most of it is."""
    changes = {p: (p - start).nan_to_num() for p, start in starts.items()}  # a zero scale's logarithm is infinite

    def keep(share: float) -> None:
        for parameter, start in starts.items():
            parameter.copy_(start + share * changes[parameter])

    divergences = {0.0: divergence}
    for share in _KEPT_SHARES:
        keep(share)
        divergences[share] = mean_divergence(job, held_out)
    keep(min(divergences, key=divergences.__getitem__))


def distill(job: Job, lessons: Lessons, held_out: Lessons) -> None:
    """The student ends no farther from the teacher on the held-out text than it began."""
    recipe, work, generator = job.recipe, job.work, job.generator("distillation")
    divergence = mean_divergence(job, held_out)
    rate = _rate(recipe, divergence)
    optimiser = torch.optim.Adam(_parameters(job), betas=_BETAS, eps=1e-10, foreach=True)
    parameters: list[nn.Parameter] = [p for group in optimiser.param_groups for p in group["params"]]
    starts = {parameter: parameter.detach().clone() for parameter in parameters}
    epochs = -(-recipe.steps * recipe.step_windows // len(lessons.text))
    batches = torch.cat([torch.randperm(len(lessons.text), generator=generator) for _ in range(epochs)]).split(
        recipe.step_windows
    )

    def state() -> Tensors:
        tensors = {
            f"{i}.{key}": value
            for i, p in enumerate(parameters)
            for key, value in {"value": p, **optimiser.state[p]}.items()
        }
        return tensors | {"done": torch.tensor(done)}

    saved = work.load("distillation") if work.has("distillation") else {}
    done = int(saved.pop("done", 0))
    for name, tensor in saved.items():
        index, key = name.split(".")
        parameter = parameters[int(index)]
        if key == "value":
            parameter.copy_(tensor)
        else:
            optimiser.state[parameter][key] = tensor.to("cpu" if key == "step" else parameter.device, copy=True)
    del saved  # Windows cannot replace a file that is mapped

    recent: list[float] = []
    job.progress(Step("distilling", done, recipe.steps, f"held-out KL divergence {divergence:.4f} before distillation"))
    while done < recipe.steps:
        share = min((done + 1) / (_WARM_UP_SHARE * recipe.steps), 1 - done / recipe.steps)
        for group in optimiser.param_groups:
            group["lr"] = rate * share * group["size"]
        recent.append(add_gradients(job, lessons, batches[done].tolist(), parameters))
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        done += 1
        if work.is_time_to_save() or done == recipe.steps:
            work.save_common("distillation", state())
        detail = None
        if done % max(recipe.steps // 16, 1) == 0:
            detail, recent = f"step {done} of {recipe.steps}, KL divergence {sum(recent) / len(recent):.4f}", []
        job.progress(Step("distilling", done, recipe.steps, detail))
    _keep_what_helps(job, held_out, starts, divergence)
