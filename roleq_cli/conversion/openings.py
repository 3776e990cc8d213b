"""Very short sequences that begin with many different tokens, as further calibration text.

Every token attends to the first, whose huge activations hang on few weights. Fitted to only as many first
tokens as there are windows, a model collapses on texts that begin with another.
"""

from typing import Any

import torch
from torch import Tensor

from roleq_cli.conversion.job import Job
from roleq_cli.conversion.own_text import chat_opening, token_count

OPENING_TOKENS = 4
_EVENNESS = 0.75  # at 1, a rare token would begin as many as a common one
_ONE_UNSEEN_IN = 8
_ONE_CHAT_IN = 32


def opening_batches(job: Job, text: Tensor, tokenizer: Any) -> list[Tensor]:
    """There are none if every text begins with the same token anyway."""
    if not job.recipe.openings or text.shape[1] < OPENING_TOKENS:
        return []
    chat = chat_opening(tokenizer, job.original.source.label)[:OPENING_TOKENS]
    if len({*text[:, 0].tolist(), *chat[:1]}) == 1:
        return []
    pieces, generator = text.unfold(1, OPENING_TOKENS, 1).flatten(0, 1), job.generator("openings")
    count = min(job.recipe.openings, len(pieces) // (4 * OPENING_TOKENS) + 1)  # at most a fifth of all the tokens
    openings = pieces[(pieces[:, 0].bincount()[pieces[:, 0]] ** -_EVENNESS).multinomial(count, generator=generator)]
    openings[1::_ONE_UNSEEN_IN, 0].random_(token_count(job, tokenizer), generator=generator)
    openings[::_ONE_CHAT_IN, : len(chat)] = torch.tensor(chat)
    return list(openings.split(text.shape[1]))
