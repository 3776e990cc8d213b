"""The lean decoder, which runs the dense Llama-like families without torch or transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, about
from roleq_cli.runtime.engine import shared_length
from roleq_cli.runtime.kernels.attention import Cache
from roleq_cli.runtime.kernels.cpu import QUERIES, STRIP
from roleq_cli.runtime.kernels.product import BATCH_TOKENS, PRECISE_TERMS, USUAL_TERMS
from roleq_cli.runtime.kernels.step import ROTATION_SHARES, Activations, Model, step
from roleq_cli.runtime.kernels.store import INPUTS, new_room
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.runtime.rope import Rope, rope_of
from roleq_cli.runtime.storing import build_stores
from roleq_cli.runtime.threads import use_threads
from roleq_cli.ternary.kernels.arrays import aligned_zeros
from roleq_cli.ternary.workers import Workers

_CACHE_STEP = 256  # positions


@dataclass(frozen=True)
class _Settings:
    heads: int
    value_heads: int
    head_size: int
    epsilon: float
    windows: list[int]
    rope: Rope


def _windows(config: dict[str, Any], blocks: int) -> list[int]:
    """How far back each block attends."""
    longest, window = config["max_position_embeddings"], config.get("sliding_window")
    if not window or not config.get("use_sliding_window", True):
        return [longest] * blocks
    if "max_window_layers" not in config:
        return [window] * blocks
    kinds = config.get("layer_types") or [None] * blocks
    slides = [kind == "sliding_attention" if kind else i >= config["max_window_layers"] for i, kind in enumerate(kinds)]
    return [window if sliding else longest for sliding in slides]


def _settings(model: PackedModel) -> _Settings | None:
    """None unless the config and the shapes are as the kernels take them, which check no bounds."""
    anatomy = model.anatomy
    config: dict[str, Any] = dict(anatomy.architecture.lean_defaults or ()) | (model.source.config or {})
    attention, width = anatomy.halves[0].branches[0], anatomy.width
    try:
        heads = config["num_attention_heads"]
        value_heads, size = config.get("num_key_value_heads") or heads, attention.writer.shape[1] // heads
        rope = rope_of(config, size, partial=len(attention.readers) == 1)
        windows, epsilon = _windows(config, config["num_hidden_layers"]), float(config["rms_norm_eps"])
        if not all(type(count) is int and count > 0 for count in (heads, value_heads, size, *windows)):
            return None
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError):
        return None  # transformers knows the defaults, or says what is wrong
    for half in anatomy.halves:
        (branch,) = half.branches
        hidden = heads * size if half.is_attention else branch.writer.shape[1]
        read = (heads + 2 * value_heads) * size if half.is_attention else 2 * hidden
        outputs, inputs = zip(*(site.shape for site in branch.readers), strict=True)
        if (sum(outputs), set(inputs), branch.writer.shape) != (read, {width}, (width, hidden)):
            return None
    usual = (
        config.get("hidden_act", "silu") == "silu"
        and heads % value_heads == 0
        and 2 * len(windows) == len(anatomy.halves)
    )
    if not (usual and rope and 2 * len(rope.frequencies) <= size and anatomy.shapes[anatomy.head][1:] == (width,)):
        return None
    return _Settings(heads, value_heads, size, epsilon, windows, rope)


class Decoder:
    """Keeps the keys and values of the last sequence, and works only on what a new one adds to it."""

    name = "lean decoder"

    def __init__(self, model: PackedModel, settings: _Settings, threads: int | None, precise: bool) -> None:
        anatomy, packed, self._settings = model.anatomy, model.source.packed, settings
        self._threads, self._precise = use_threads(threads), precise
        entries = [model.entry(site, model.vector(f"{site.path}.bias", site.shape[0])) for site in anatomy.sites]
        with Workers(threads) as workers:
            (self.store,) = build_stores([[*entries, *map(model.entry, anatomy.ends)]], workers)

        def gain(norm: str, length: int) -> np.ndarray:
            if (vector := model.vector(f"{norm}.weight", length)) is None:
                raise RoleqError(f"has no tensor for {norm!r}, which its architecture needs.")
            return vector

        halves, width, size = anatomy.halves, anatomy.width, settings.head_size
        normed = halves[::2] if anatomy.name_of(f"{halves[0].module}.q_norm.weight") else []
        head_gains = [gain(f"{half.module}.{kind}_norm", size) for half in normed for kind in "qk"]
        rotation = packed.rotation_tensor.read().copy() if packed.rotation_tensor else np.zeros(0, np.uint8)
        self.model = Model(
            np.stack(
                [
                    gain(norm, width)
                    for norm in (*(h.norm for h in halves), anatomy.path(anatomy.architecture.final_norm))
                ]
            ),
            np.array(head_gains, np.float32).reshape(-1, 2, size),
            np.array(settings.windows, np.int64),
            rotation.view(np.uint16).reshape(-1, width),
            settings.heads,
            settings.value_heads,
            len(halves[0].branches[0].readers),
            len(halves[1].branches[0].readers),
            settings.epsilon,
        )
        if len(self.model.rotation) not in (0, width):
            raise RoleqError("has a rotation of another width than its embedding.")
        self.vocabulary = min(anatomy.shapes[name][0] for name in anatomy.ends)
        blocks, terms = self.store.table[: len(entries)], PRECISE_TERMS if precise else USUAL_TERMS
        widest = max(sum(site.shape[0] for site in half.branches[0].readers) for half in halves)
        stream, inputs, outputs = (
            np.zeros((BATCH_TOKENS, n), np.float32) for n in (width, blocks[:, INPUTS].max(), max(widest, width))
        )
        self._activations = Activations(
            stream,
            inputs,
            outputs,
            np.zeros((ROTATION_SHARES, 2, width), np.float32),
            np.zeros((1, anatomy.shapes[anatomy.head][0]), np.float32),
        )
        self._rooms = (
            new_room(
                blocks, max(self.model.attention_readers, self.model.mlp_readers), terms, BATCH_TOKENS, self._threads
            ),
            new_room(self.store.table[-1:], 1, terms, 1, self._threads),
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
        if positions > (held := (old := self._cache).steps.shape[2]):
            self._cache = new = self._new_cache((positions + positions // 4) // _CACHE_STEP * _CACHE_STEP + _CACHE_STEP)
            new.keys[:, : held // STRIP], new.values[:, :, :held], new.steps[:, :, :held] = old[:3]

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those of the token after this sequence. They hold until the next call."""
        rope, tokens = self._settings.rope, list(tokens)
        is_long = len(tokens) > rope.short_length
        known = shared_length(self._tokens, tokens) if is_long == self._is_long else 0
        if not tokens or not 0 <= min(tokens[known:]) <= max(tokens[known:]) < self.vocabulary:
            raise RoleqError(f"the model takes one or more tokens below {self.vocabulary:,}.")
        use_threads(self._threads)
        self._make_room(len(tokens))
        self._tokens = []  # in case of an interrupt
        parts = [tuple(part) for part in (self.model, self.store, self._cache, self._activations, *self._rooms)]
        for start in range(known, len(tokens), BATCH_TOKENS):
            stop = min(start + BATCH_TOKENS, len(tokens))
            step(
                *parts,
                np.array(tokens[start:stop], np.int64),
                start,
                rope.angles(start, stop, is_long),
                stop == len(tokens),
            )
        self._tokens, self._is_long = tokens, is_long
        return self._activations.logits[0]


def lean_decoder(source: Checkpoint, threads: int | None = None, precise: bool = False) -> Decoder | None:
    """None for a model that it does not run. If `precise`, activations keep 22 bits instead of 8."""
    if not source.is_packed or not source.architecture or source.architecture.lean_defaults is None:
        return None
    model = PackedModel(source)
    anatomy = model.anatomy
    with about(f"{source.label}:"):
        all_packed = all(map(model.description, anatomy.sites)) and all(map(model.description, anatomy.ends))
        if not all_packed or model.why_not_runnable() or not (settings := _settings(model)):
            return None
    with Workers(threads) as workers:
        check_data(source.packed, workers)
    with about(f"{source.label}:"):
        return Decoder(model, settings, threads, precise)
