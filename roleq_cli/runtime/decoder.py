"""The lean decoder, which runs the dense Llama-like families without torch or transformers."""

from collections.abc import Sequence

import numpy as np

from roleq_cli.checkpoint.anatomy import Anatomy
from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, about
from roleq_cli.runtime.engine import check_tokens, shared_length
from roleq_cli.runtime.float_ends import FloatEnds, has_float_ends
from roleq_cli.runtime.kernels.attention import Cache
from roleq_cli.runtime.kernels.cpu import QUERIES, STRIP
from roleq_cli.runtime.kernels.product import BATCH_TOKENS, PRECISE_TERMS, USUAL_TERMS
from roleq_cli.runtime.kernels.step import ROTATION_SHARES, Activations, Model, step
from roleq_cli.runtime.kernels.store import new_room
from roleq_cli.runtime.lean_settings import Settings, lean_settings
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.runtime.storing import build_stores
from roleq_cli.runtime.threads import use_threads
from roleq_cli.ternary.kernels.arrays import aligned_zeros
from roleq_cli.ternary.workers import Workers

_CACHE_STEP = 256  # positions


def _float_parts(model: PackedModel, settings: Settings) -> Model:
    anatomy, rotation = model.anatomy, model.source.packed.rotation_tensor
    halves, width, size = anatomy.halves, anatomy.width, settings.head_size

    if rotation and rotation.shape != (width, width):
        raise RoleqError("has a rotation of another width than its embedding.")
    norms = [*(half.norm for half in halves), anatomy.final_norm]
    normed = halves[::2] if anatomy.name_of(f"{halves[0].module}.q_norm.weight") else []
    head_gains = [model.gain(f"{half.module}.{kind}_norm", size) for half in normed for kind in "qk"]
    return Model(
        np.stack([model.gain(norm, width) for norm in norms]),
        np.array(head_gains, np.float32).reshape(-1, 2, size),
        np.array(settings.windows, np.int64),
        np.array(rotation.read().view(np.uint16) if rotation else [], np.uint16).reshape(-1, width),
        settings.heads,
        settings.value_heads,
        len(halves[0].branches[0].readers),
        len(halves[1].branches[0].readers),
        settings.epsilon,
    )


def _new_activations(anatomy: Anatomy) -> Activations:
    width, most_inputs = anatomy.width, max(site.shape[1] for site in anatomy.sites)
    most_outputs = max(sum(site.shape[0] for site in half.branches[0].readers) for half in anatomy.halves)
    return Activations(
        aligned_zeros(np.float32, BATCH_TOKENS, width),
        aligned_zeros(np.float32, BATCH_TOKENS, most_inputs),
        aligned_zeros(np.float32, BATCH_TOKENS, max(most_outputs, width) + 16),  # keeps rows in other cache sets
        aligned_zeros(np.float32, ROTATION_SHARES, 2, width),
        aligned_zeros(np.float32, 1, anatomy.shapes[anatomy.head][0]),
    )


class Decoder:
    """Keeps the keys and values of the last sequence, and works only on what a new one adds to it."""

    name = "lean decoder"

    def __init__(self, model: PackedModel, settings: Settings, threads: int | None, precise: bool) -> None:
        anatomy = model.anatomy
        self._settings, self._threads, self._precise = settings, use_threads(threads), precise
        self.model, self._activations = _float_parts(model, settings), _new_activations(anatomy)
        self.vocabulary = min(anatomy.shapes[name][0] for name in anatomy.ends)
        entries = [model.entry(site, model.vector(f"{site.path}.bias", site.shape[0])) for site in anatomy.sites]
        self._float_ends = FloatEnds(model) if has_float_ends(model) else None
        ends = [] if self._float_ends else [model.entry(name) for name in anatomy.ends]
        with Workers(threads) as workers:
            (self.store,) = build_stores([entries + ends], workers)
        table, terms = self.store.table, PRECISE_TERMS if precise else USUAL_TERMS
        readers = max(self.model.attention_readers, self.model.mlp_readers)
        self._rooms = (
            new_room(table[: len(entries)], readers, terms, BATCH_TOKENS, self._threads),
            new_room(table[-1:], 1, terms, 1, self._threads),
        )
        self._cache, self._is_long = self._new_cache(0), False
        self._tokens: list[int] = []

    def _new_cache(self, positions: int) -> Cache:
        heads, size = len(self.model.windows) * self.model.value_heads, self._settings.head_size
        strips = -(-size // STRIP)
        return Cache(
            aligned_zeros(np.int16, heads, positions // STRIP, size, STRIP),
            aligned_zeros(np.int16 if self._precise else np.int8, heads, strips, positions, STRIP),
            aligned_zeros(np.float32, heads, 2, positions),
            aligned_zeros(np.float32, self._threads, QUERIES, positions + 16),
            aligned_zeros(np.float32, self._threads, QUERIES, strips * STRIP),
        )

    def _make_room(self, positions: int) -> None:
        old, held = self._cache, self._cache.steps.shape[2]
        if positions > held:
            self._cache = new = self._new_cache((positions + positions // 4) // _CACHE_STEP * _CACHE_STEP + _CACHE_STEP)
            new.keys[:, : held // STRIP], new.values[:, :, :held], new.steps[:, :, :held] = old[:3]

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those of the token after this sequence. They hold until the next call."""
        rope, now, tokens = self._settings.rope, self._activations, list(tokens)
        is_long = len(tokens) > rope.short_length
        known = shared_length(self._tokens, tokens) if is_long == self._is_long else 0
        check_tokens(tokens[known:], self.vocabulary)
        use_threads(self._threads)
        self._make_room(len(tokens))
        self._tokens = []  # in case of an interrupt
        parts = [tuple(part) for part in (self.model, self.store, self._cache, now, *self._rooms)]
        for start in range(known, len(tokens), BATCH_TOKENS):
            stop = min(start + BATCH_TOKENS, len(tokens))
            batch, angles = np.array(tokens[start:stop], np.int64), rope.angles(start, stop, is_long)
            self._rooms[0].opens[0] = start == 0
            if self._float_ends:
                now.stream[: len(batch)] = self._float_ends.embed(batch)
            step(*parts, batch, start, angles, stop == len(tokens))
        if self._float_ends:
            self._float_ends.write_logits(now.inputs[0], now.logits[0])
        self._tokens, self._is_long = tokens, is_long
        return now.logits[0]


def lean_decoder(source: Checkpoint, threads: int | None = None, precise: bool = False) -> Decoder | None:
    """None for a model that it does not run. If `precise`, activations keep 22 bits instead of 8, to compare
    its logits with a float model's.
    """
    if not source.is_packed or not source.architecture or source.architecture.lean_defaults is None:
        return None
    model = PackedModel(source)
    anatomy = model.anatomy
    with about(f"{source.label}:"):
        has_ends = all(map(model.description, anatomy.ends)) or has_float_ends(model)
        if not (has_ends and all(map(model.description, anatomy.sites))) or model.why_not_runnable():
            return None
        if not (settings := lean_settings(anatomy, source.config or {})):
            return None
    with Workers(threads) as workers:
        check_data(source.packed, workers)
    with about(f"{source.label}:"):
        return Decoder(model, settings, threads, precise)
