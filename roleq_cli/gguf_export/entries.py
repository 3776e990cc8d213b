"""The tensors of an exported file, under llama.cpp's names. Their data is made only when it is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.checkpoint.dense_reader import float_values
from roleq_cli.gguf_export.blueprint import Blueprint
from roleq_cli.gguf_export.encodings import EMBEDDING_TYPE, HEAD_TYPE, encode_floats, encode_ternary
from roleq_cli.gguf_export.folding import fold_scales
from roleq_cli.gguf_export.padding import Span
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.ternary.workers import runs

_BAND_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Entry:
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    weights: int  # without the padding
    data: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return int(np.prod(quant_shape_to_byte_shape(self.shape, self.kind)))


def _vector(name: str, values: np.ndarray, span: Span | None = None) -> Entry:
    padded = (span.spread(values) if span else values).astype(np.float32)
    return Entry(name, GGMLQuantizationType.F32, padded.shape, len(values), lambda: padded)


@dataclass(frozen=True)
class Entries:
    model: PackedModel
    blueprint: Blueprint
    kind: GGMLQuantizationType

    def _norm(self, name: str, gain: np.ndarray) -> Entry:
        return _vector(f"{name}.weight", gain * self.blueprint.narrowing**0.5, self.blueprint.padding.stream)

    def _end(self, name: str, tensor: str, kind: GGMLQuantizationType, turn: np.ndarray | None = None) -> Entry:
        (tokens, width), stream = self.model.anatomy.shapes[tensor], self.blueprint.padding.stream

        def band(rows: slice) -> np.ndarray:
            if description := self.model.description(tensor):
                values = self.model.source.packed.matrix(description).dense(rows)
            else:
                values = self.model.source.packed.kept[tensor].weights().values(rows)
            return encode_floats(stream.spread(values if turn is None else values @ turn, 1).astype(np.float32), kind)

        def data() -> np.ndarray:
            return np.vstack([band(rows) for rows in runs(tokens, max(_BAND_WEIGHTS // width, 1))])

        return Entry(name, kind, (tokens, stream.length), tokens * width, data)

    def _ends(self) -> Iterator[Entry]:
        anatomy, rotation = self.model.anatomy, self.model.source.packed.rotation_tensor
        gain, turn = self.model.gain(anatomy.final_norm, anatomy.width), None
        if rotation:  # llama.cpp has no map before the head, so the head takes it in and is no longer tied
            matrix = float_values(rotation)
            gain, turn = np.ones_like(gain), (matrix.T * gain) @ matrix
        is_tied = anatomy.is_tied and turn is None
        yield self._end("token_embd.weight", anatomy.embedding, HEAD_TYPE if is_tied else EMBEDDING_TYPE)
        yield self._norm("output_norm", gain)
        if not is_tied:
            yield self._end("output.weight", anatomy.head, HEAD_TYPE, turn)

    def _ternary(self, site: Site, scales: np.ndarray, rows: Span, columns: Span) -> np.ndarray:
        description = self.model.description(site)
        assert description is not None
        trits = self.model.source.packed.matrix(description).codes()
        return encode_ternary(rows.spread(columns.spread(trits, 1)), rows.spread(scales), self.kind)

    def _spans(self, half: Half) -> dict[str, tuple[Span, Span]]:
        """The names, rows and columns of a half's matrices, in their order."""
        padding, size = self.blueprint.padding, self.blueprint.settings.head_size
        stream, hidden, queries, keys = padding.stream, padding.hidden, padding.queries, padding.values
        if not half.is_attention:
            return {"ffn_gate": (hidden, stream), "ffn_up": (hidden, stream), "ffn_down": (stream, hidden)}
        if self.blueprint.family.pairs_neighbours:
            queries, keys = queries.paired(size), keys.paired(size)
        readers = {"attn_q": (queries, stream), "attn_k": (keys, stream), "attn_v": (padding.values, stream)}
        return readers | {"attn_output": (stream, padding.queries)}

    def _half(self, half: Half) -> Iterator[Entry]:
        block, size = f"blk.{half.block}", self.blueprint.settings.head_size
        scales, grown = fold_scales(self.model, half, size)
        norm = f"{block}.{'attn' if half.is_attention else 'ffn'}_norm"
        yield self._norm(norm, self.model.gain(half.norm, self.model.anatomy.width))
        for site, (name, (rows, columns)) in zip(half.sites, self._spans(half).items(), strict=True):
            data = partial(self._ternary, site, scales[site], rows, columns)
            yield Entry(f"{block}.{name}.weight", self.kind, (rows.length, columns.length), site.weights, data)
            if (bias := self.model.vector(f"{site.path}.bias", site.shape[0])) is not None:
                yield _vector(f"{block}.{name}.bias", bias * grown if site == half.sites[-2] else bias, rows)
        for letter in "qk":
            if (gain := self.model.vector(f"{half.module}.{letter}_norm.weight", size)) is not None:
                yield _vector(f"{block}.attn_{letter}_norm.weight", gain)

    def __iter__(self) -> Iterator[Entry]:
        if (divisors := self.blueprint.rope_divisors()) is not None:
            yield _vector("rope_freqs.weight", divisors)
        yield from self._ends()
        for half in self.model.anatomy.halves:
            yield from self._half(half)
