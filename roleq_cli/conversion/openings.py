"""Very short sequences that begin with many different tokens, as further calibration text.

Every token attends to the first, whose huge activations hang on few weights. Fitted to only as many first
tokens as there are windows, a model collapses on texts that begin with another.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from roleq_cli.conversion.job import Job
from roleq_cli.conversion.own_text import chat_opening, token_count

OPENING_TOKENS = 4
_EVENNESS = 0.75  # at 1, a rare token would begin as many as a common one
_ONE_OF_THE_TEXT_IN = 4
_ONE_CHAT_IN = 32
_BAND_ROWS = 4096
_RIDGE = 0.01


def leverages(embedding: Tensor, device: torch.device) -> Tensor:
    """How unlike the others each row's direction is: its squared Mahalanobis distance from their mean."""
    count, width = embedding.shape

    def directions() -> Iterator[Tensor]:
        return (normalize(band.to(device).float(), dim=1) for band in embedding.split(_BAND_ROWS))

    mean = torch.stack([band.sum(0) for band in directions()]).sum(0) / count
    spread = torch.eye(width, device=device) * (_RIDGE / width)
    for band in directions():
        spread.addmm_((band - mean).T, band - mean, alpha=1 / count)
    inverse = torch.linalg.inv(spread)
    return torch.cat([torch.linalg.vecdot((band - mean) @ inverse, band - mean) for band in directions()]).cpu()


def opening_batches(job: Job, text: Tensor, embedding: Tensor, tokenizer: Any) -> list[Tensor]:
    """There are none if every text begins with the same token anyway."""
    if not job.recipe.openings or text.shape[1] < OPENING_TOKENS:
        return []
    chat = chat_opening(tokenizer, job.original.source.label)[:OPENING_TOKENS]
    if len({*text[:, 0].tolist(), *chat[:1]}) == 1:
        return []
    pieces, generator = text.unfold(1, OPENING_TOKENS, 1).flatten(0, 1), job.generator("openings")
    count = min(job.recipe.openings, len(pieces) // (4 * OPENING_TOKENS) + 1)  # at most a fifth of all the tokens
    openings = pieces[(pieces[:, 0].bincount()[pieces[:, 0]] ** -_EVENNESS).multinomial(count, generator=generator)]
    # The tokens that are least like the rest fail first, and a fit to them holds for those in between.
    unusual = leverages(embedding[: token_count(job, tokenizer)], job.team.device).argsort(descending=True, stable=True)
    rows = torch.where(torch.arange(count) % _ONE_OF_THE_TEXT_IN)[0][: len(unusual)]
    openings[rows, 0] = unusual[: len(rows)]
    openings[::_ONE_CHAT_IN, : len(chat)] = torch.tensor(chat)
    return list(openings.split(text.shape[1]))
