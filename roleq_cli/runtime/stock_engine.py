"""Generating through transformers, for the models that the lean decoder does not run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError
from roleq_cli.runtime.continuation import Continuation
from roleq_cli.runtime.devices import torch_job
from roleq_cli.runtime.engine import shared_length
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
        tokens, vocabulary = list(tokens), self._model.config.get_text_config().vocab_size
        if not tokens or not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise RoleqError(f"the model takes one or more tokens below {vocabulary:,}.")
        known = shared_length(self._tokens, tokens)
        if not known or known < len(self._tokens):  # a cache with sliding windows cannot be wound back
            self._continuation, known = Continuation(self._model), 0
        self._tokens = []  # in case of an interrupt
        with torch_job(self._threads), torch.inference_mode():
            output = self._continuation.run(torch.tensor([tokens[known:]]), logits_to_keep=1)
        self._tokens = tokens
        return output.logits[0, -1].numpy()
