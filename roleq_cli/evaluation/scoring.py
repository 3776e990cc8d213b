"""Perplexity, and the divergence from another model, on windows of text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from roleq_cli.errors import RoleqError
from roleq_cli.ternary.workers import runs

_LOGIT_ROWS = 128


@dataclass(frozen=True)
class Predictions:
    """A model's final states for each window. With its head they give its logits, a few at a time."""

    windows: Tensor
    states: list[Tensor]
    logits: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scores:
    perplexity: float
    kl_divergence: float | None
    top_token_agreement: float | None


def _head_of(model: Any, probe: Tensor) -> Callable[[Tensor], Tensor]:
    """The map from final states to logits, which outlives the model's blocks."""
    head: nn.Module = model.get_output_embeddings()
    cap = getattr(model.config, "final_logit_softcapping", None)
    factor = (getattr(model.config, "logit_scale", None) or 1) / (getattr(model.config, "logits_scaling", None) or 1)

    def logits(states: Tensor) -> Tensor:
        values = head(states.to(probe.device)).mul_(factor)
        return (values / cap).tanh() * cap if cap else values

    ours, theirs = logits(model.base_model(probe).last_hidden_state), model(probe).logits
    if not theirs.isfinite().all():
        raise RoleqError("gives logits that are not finite.")
    if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3):
        raise RoleqError("does more after its last block than apply a head, which eval does not cover.")
    return logits


@torch.no_grad()
def predict(model: Any, windows: Tensor, advance: Callable[[int], None]) -> Predictions:
    logits, states = _head_of(model, windows[:1, :4].to(model.device)), []
    for window in windows:
        states.append(model.base_model(window[None].to(model.device), use_cache=False).last_hidden_state[0, :-1].cpu())
        advance(1)
    return Predictions(windows, states, logits)


@torch.no_grad()
def score(ours: Predictions, original: Predictions | None) -> Scores:
    """Every token but a window's first is scored. The divergence is KL(original ‖ ours), in nats a token."""
    totals = torch.zeros(3, dtype=torch.float64)
    for index, (window, states) in enumerate(zip(ours.windows, ours.states, strict=True)):
        for run in runs(len(states), _LOGIT_ROWS):
            got = ours.logits(states[run]).log_softmax(1)
            totals[0] -= got.gather(1, window[1:][run, None].to(got.device)).sum().item()
            if original is ours:
                totals[2] += len(got)
            elif original:
                wanted = original.logits(original.states[index][run]).log_softmax(1)
                if wanted.shape != got.shape:
                    raise RoleqError("has another vocabulary than the original, so the two cannot be compared.")
                totals[1] += (wanted.exp() * (wanted - got)).sum().item()
                totals[2] += (wanted.argmax(1) == got.argmax(1)).sum().item()
    means = totals / sum(map(len, ours.states))
    return Scores(float(means[0].exp()), *((max(float(means[1]), 0.0), float(means[2])) if original else (None, None)))
