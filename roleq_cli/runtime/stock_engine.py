"""Generating through transformers, for the models that the lean decoder does not run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.runtime.continuation import Continuation
from roleq_cli.runtime.devices import torch_job
from roleq_cli.runtime.engine import check_tokens, shared_length
from roleq_cli.runtime.loading import can_stay_packed, load_dense, load_packed


class StockEngine:
    name = "transformers"

    def __init__(self, source: Checkpoint, threads: int | None) -> None:
        cpu, self._threads = torch.device("cpu"), threads
        with torch_job(threads):
            self._model: Any = load_packed(source) if can_stay_packed(source, cpu) else load_dense(source, cpu)
        self._continuation = Continuation(self._model)
        self._tokens: list[int] = []

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        tokens, config = list(tokens), self._model.config.get_text_config()
        check_tokens(tokens, config.vocab_size)
        known, short = shared_length(self._tokens, tokens), getattr(config, "original_max_position_embeddings", None)
        # A cache with sliding windows cannot be wound back, and LongRoPE turns all keys anew once a text is long.
        if not known or known < len(self._tokens) or known <= (short or 0) < len(tokens):
            self._continuation, known = Continuation(self._model), 0
        self._tokens = []  # in case of an interrupt
        with torch_job(self._threads), torch.inference_mode():
            output = self._continuation.run(torch.tensor([tokens[known:]]), logits_to_keep=1)
        self._tokens = tokens
        return output.logits[0, -1].numpy()
