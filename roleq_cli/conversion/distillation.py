"""Stage 5: with the trits frozen, train the log-scales and norm gains on KL(teacher ‖ student)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Dense
from roleq_cli.conversion.recipes import Recipe
from roleq_cli.conversion.sensitivity import LOGIT_ROWS, backward_through_head
from roleq_cli.conversion.work import Tensors
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Step

_WARM_UP_SHARE = 0.05
_BETAS = (0.9, 0.99)


@dataclass(frozen=True)
class Lessons:
    """Windows of text with the teacher's final states, which its head turns into what is to be learned."""

    text: Tensor
    states: list[Tensor]
    head: Dense

    def __getitem__(self, windows: slice) -> "Lessons":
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
            for start in range(0, len(states), LOGIT_ROWS):
                gradient_of(states[start : start + LOGIT_ROWS], slice(start, start + LOGIT_ROWS))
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
