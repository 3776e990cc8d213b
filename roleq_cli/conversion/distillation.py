"""With the trits frozen, train the log-scales and norm gains on KL(teacher ‖ student)."""

import torch
from torch import nn

from roleq_cli.conversion.divergence import Lessons, add_gradients
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.recipes import Recipe
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Step

_WARM_UP_SHARE = 0.05
_BETAS = (0.9, 0.99)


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


def distill(job: Job, lessons: Lessons, divergence: float) -> None:
    """For a student that starts at this divergence."""
    recipe, work, generator = job.recipe, job.work, job.generator("distillation")
    rate = _rate(recipe, divergence)
    optimiser = torch.optim.Adam(_parameters(job), betas=_BETAS, eps=1e-10, foreach=True)
    parameters: list[nn.Parameter] = [p for group in optimiser.param_groups for p in group["params"]]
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
