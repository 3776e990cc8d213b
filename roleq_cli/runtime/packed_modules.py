"""Torch modules whose weights stay packed. They follow their inputs' device, and have no gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roleq_cli.runtime.device_product import DeviceMatrix
from roleq_cli.runtime.kernels.cpu import TILE
from roleq_cli.runtime.kernels.product import BATCH_TOKENS, USUAL_TERMS, multiply_one
from roleq_cli.runtime.kernels.relaying import read_rows
from roleq_cli.runtime.kernels.store import INPUTS, OUTPUTS, Room, Store, new_room
from roleq_cli.runtime.threads import use_threads


class Workshop:
    """The working room that a model's blocks share. Kernels hold the interpreter's lock, so they take turns."""

    def __init__(self, stores: list[Store]) -> None:
        self._table = np.vstack([store.table for store in stores])
        self._rooms: dict[tuple[int, int], Room] = {}
        self.opens = np.zeros(0, bool)  # for each token of the current pass, whether it begins its sequence

    def note_openings(self, model: nn.Module, arguments: tuple, options: dict[str, Any]) -> None:
        """A hook for the model. Padding must not change which token is rounded finely."""
        given = (*arguments[:1], options.get("input_ids"), options.get("inputs_embeds"))
        inputs, mask = next((tensor for tensor in given if tensor is not None), None), options.get("attention_mask")
        if inputs is None or inputs.ndim < 2:
            return
        sequences, length = inputs.shape[:2]
        if isinstance(mask, Tensor) and mask.ndim == 2:
            self.opens = (mask.cumsum(1) == 1)[:, -length:].numpy(force=True).ravel()
        else:  # several tokens at once are taken to begin a sequence
            self.opens = np.tile((np.arange(length) == 0) & (length > 1), sequences)

    def room(self, tokens: int) -> Room:
        key = (BATCH_TOKENS if tokens >= TILE else TILE - 1, use_threads(torch.get_num_threads()))
        if key not in self._rooms:
            self._rooms[key] = new_room(self._table, 1, USUAL_TERMS, *key)
        return self._rooms[key]


class PackedLinear(nn.Module):
    """inputs @ Wᵀ + bias, straight from the trits of the first matrix of a store."""

    def __init__(self, store: Store, workshop: Workshop, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.store, self._arrays, self._workshop, self.bias = store, tuple(store), workshop, bias
        self.out_features, self.in_features = (int(store.table[0, field]) for field in (OUTPUTS, INPUTS))
        self._on_device: DeviceMatrix | None = None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _cpu_product(self, inputs: Tensor) -> Tensor:
        self._on_device = None
        rows = np.ascontiguousarray(inputs.float().numpy(force=True)).reshape(-1, self.in_features)
        outputs, room = np.empty((len(rows), self.out_features), np.float32), self._workshop.room(len(rows))
        opens = self._workshop.opens
        if inputs.ndim != 3 or len(opens) != len(rows):  # an expert or the head sees only some tokens
            opens = np.zeros(len(rows), bool)
        for start in range(0, len(rows), BATCH_TOKENS):
            batch = slice(start, start + BATCH_TOKENS)
            room.opens[: len(opens[batch])] = opens[batch]
            multiply_one(self._arrays, rows[batch], outputs[batch], tuple(room))
        return torch.from_numpy(outputs)

    def _device_product(self, inputs: Tensor) -> Tensor:
        if self._on_device is None or self._on_device.device != inputs.device:
            self._on_device = DeviceMatrix(self.store, inputs.device)
        return self._on_device.product(inputs.detach().reshape(-1, self.in_features))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"a packed layer of {self.in_features} inputs was given {inputs.shape[-1]}")
        outputs = self._cpu_product(inputs) if inputs.is_cpu else self._device_product(inputs)
        result = outputs.reshape(*inputs.shape[:-1], self.out_features).to(inputs.dtype)
        return result if self.bias is None else result + self.bias


class PackedEmbedding(nn.Module):
    """Looks rows up in a store, which a tied head shares."""

    like: Tensor

    def __init__(self, store: Store, factor: float) -> None:
        super().__init__()
        self.store, self.factor = store, factor
        self.num_embeddings, self.embedding_dim = (int(store.table[0, field]) for field in (OUTPUTS, INPUTS))
        self.register_buffer("like", torch.empty(0), persistent=False)  # follows the model's type and device

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.numpy(force=True).astype(np.int64).ravel()
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.num_embeddings:
            raise IndexError(f"a token is not among the model's {self.num_embeddings}")
        vectors = np.empty((len(rows), self.embedding_dim), np.float32)
        read_rows(self.store, rows, vectors)
        return torch.from_numpy(vectors * self.factor).to(self.like).reshape(*tokens.shape, self.embedding_dim)
