"""Calibration text that the model writes itself, half of it as chat if it has a template."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Half
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.user_text import opening_tokens
from roleq_cli.conversion.work import Tensors
from roleq_cli.errors import library_errors
from roleq_cli.progress import Step
from roleq_cli.runtime.continuation import Continuation
from roleq_cli.ternary.workers import runs

CACHE_BYTES = 3 << 30
_MOST_ROWS = 128
_MARK = "\ue000"  # stands where the user's words would


def cache_bytes_per_token(halves: list[Half]) -> int:
    """Keys and values in float32: all that the attention's readers give, less the queries."""
    branches = [half.branches[0] for half in halves if half.is_attention]
    return 4 * sum(sum(site.shape[0] for site in b.readers) - b.writer.shape[1] for b in branches)


def chat_opening(tokenizer: Any, label: str) -> list[int]:
    """The tokens up to where a user's first message begins."""
    if tokenizer is None or not tokenizer.chat_template:
        return []
    with library_errors(f"{label}: its chat template fails"):
        text = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
    return tokenizer(text.partition(_MARK)[0], add_special_tokens=False).input_ids


def token_count(job: Job, tokenizer: Any) -> int:
    """An embedding may have spare rows, which were never trained."""
    rows = job.network.config.vocab_size
    return min(len(tokenizer), rows) if tokenizer else rows


def _sample(job: Job, openings: list[list[int]], first: int, total: int) -> Tensors:
    """Continue each opening to a whole window, at temperature 1 and straight on past any stop token."""
    network, window, generator = job.network, job.recipe.window, job.generator(f"text {first}")
    given = torch.tensor([(opening + [-1] * window)[:window] for opening in openings], device=network.arithmetic.device)
    tokens, continuation = given.clone(), Continuation(network.model.base_model, window)
    for position in range(1, window):
        output = continuation.run(tokens[:, position - 1, None])
        chances = network.logits(output.last_hidden_state[:, 0]).softmax(1).cumsum(1)
        draws = torch.rand(len(tokens), 1, generator=generator).to(chances.device) * chances[:, -1:]
        drawn = torch.searchsorted(chances, draws)[:, 0].clamp_max(chances.shape[1] - 1)
        tokens[:, position] = torch.where(given[:, position] < 0, drawn, given[:, position])
        job.progress(Step("writing calibration text", first * window + len(tokens) * (position + 1), total * window))
    return {"tokens": tokens}


def write_calibration(job: Job, teacher: Teacher, tokenizer: Any) -> Tensor:
    """Windows [n, tokens]. Plain ones begin with a random token, so that their subjects differ."""
    recipe, anatomy = job.recipe, job.original.anatomy
    total = recipe.text_windows + recipe.held_out_windows
    starts = torch.randint(token_count(job, tokenizer), (total,), generator=job.generator("starts"))
    plain, chat = opening_tokens(tokenizer) if tokenizer else [], chat_opening(tokenizer, job.original.source.label)
    chat = chat if len(chat) <= recipe.window // 2 else []
    openings = [chat if chat and row % 2 else [*plain, start] for row, start in enumerate(starts.tolist())]
    most = min(max(CACHE_BYTES // (cache_bytes_per_token(anatomy.halves) * recipe.window), 4), _MOST_ROWS)
    rounds = -(-total // (most * job.team.size))
    rows = -(-total // (rounds * job.team.size))
    parts = {f"text.{run.start}": partial(_sample, job, openings[run], run.start, total) for run in runs(total, rows)}
    with job.network.holding(teacher.weights(*anatomy.halves)):
        job.work.share_out(parts)
    return torch.cat([job.work.load(name)["tokens"] for name in parts])
