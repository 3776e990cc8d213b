"""Running a transformers model a few tokens at a time."""

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


class _ReservedLayer(DynamicLayer):
    """Writes into room that is set aside once. The stock layer copies all that it holds for each token."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        self._positions = positions

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._room = keys.new_empty(2, *keys.shape[:2], self._positions, keys.shape[3])
        start = self.get_seq_length()
        held = self._room[..., : start + keys.shape[2], :]
        held[0, :, :, start:], held[1, :, :, start:] = keys, values
        self.keys, self.values = held
        return self.keys, self.values


class Continuation:
    """Keeps the keys and values of the tokens so far, with room for `positions` if that is known."""

    def __init__(self, model: Any, positions: int | None = None) -> None:
        self._model, self._cache = model, None
        self._name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        if positions:
            self._cache = Cache([_ReservedLayer(positions) for _ in range(model.config.num_hidden_layers)])

    def run(self, tokens: Tensor, **options: Any) -> Any:
        output = self._model(tokens, use_cache=True, **{self._name: self._cache}, **options)
        self._cache = getattr(output, self._name)
        return output
