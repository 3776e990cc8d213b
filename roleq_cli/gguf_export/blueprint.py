"""All that an exported file says of a model apart from its weights, and whether llama.cpp can run that model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, RopeScalingType, quant_shape_to_byte_shape

from roleq_cli.checkpoint.anatomy import Anatomy
from roleq_cli.checkpoint.architectures import ARCHITECTURES, GgufFamily
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, about
from roleq_cli.gguf_export.encodings import EMBEDDING_TYPE, HEAD_TYPE
from roleq_cli.gguf_export.padding import Padding, least_padding
from roleq_cli.gguf_export.ternary_types import TernaryType
from roleq_cli.gguf_export.tokens import Tokens
from roleq_cli.runtime.lean_settings import Settings, lean_settings
from roleq_cli.runtime.rope import RopeConfig, rope_of
from roleq_cli.runtime.vocabulary import Vocabulary

_BYTES_PER_TOKEN = 40  # its text, its type and its merge


@dataclass(frozen=True)
class Blueprint:
    anatomy: Anatomy
    family: GgufFamily
    settings: Settings
    rope: RopeConfig
    padding: Padding
    tokens: Tokens
    context: int  # llama.cpp has no sliding window for these families, so the context ends where one would begin

    @property
    def narrowing(self) -> float:
        """What padding the stream with zeros does to its mean square."""
        return self.anatomy.width / self.padding.stream.length

    def rope_divisors(self) -> np.ndarray | None:
        """For the scaling that llama.cpp takes as a tensor."""
        if self.rope.kind != "llama3":
            return None
        return self.rope.plain(self.settings.head_size) / self.settings.rope.frequencies

    def _row_bytes(self, kind: GGMLQuantizationType) -> int:
        return quant_shape_to_byte_shape((self.padding.stream.length,), kind)[0]

    def block_bytes(self, kind: TernaryType) -> int:
        """Those of all the blocks' matrices, with their padding."""
        padding = self.padding
        units = 2 * padding.queries.length + 2 * padding.values.length + 3 * padding.hidden.length
        return units * len(self.anatomy.halves) // 2 * self._row_bytes(GGMLQuantizationType[kind.name])

    def file_bytes(self, kind: TernaryType) -> int:
        """About, with a head of its own."""
        each_token = self._row_bytes(EMBEDDING_TYPE) + self._row_bytes(HEAD_TYPE) + _BYTES_PER_TOKEN
        gains = 4 * self.padding.stream.length * (len(self.anatomy.halves) + 1)
        return self.block_bytes(kind) + gains + each_token * self.anatomy.vocabulary

    def write(self, writer: GGUFWriter) -> None:
        padding, size, tokens = self.padding, self.settings.head_size, self.anatomy.vocabulary
        writer.add_block_count(len(self.anatomy.halves) // 2)
        writer.add_context_length(self.context)
        writer.add_vocab_size(tokens)
        writer.add_embedding_length(padding.stream.length)
        writer.add_feed_forward_length(padding.hidden.length)
        writer.add_head_count(padding.queries.length // size)
        writer.add_head_count_kv(padding.values.length // size)
        writer.add_key_length(size)
        writer.add_value_length(size)
        writer.add_layer_norm_rms_eps(self.settings.epsilon * self.narrowing)
        writer.add_rope_dimension_count(size)
        writer.add_rope_freq_base(self.rope.base)
        if self.rope.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope.kind))
            writer.add_rope_scaling_factor(self.rope.factor)
            writer.add_rope_scaling_orig_ctx_len(self.rope.original)
        self.tokens.write(writer, tokens)


def _has_rope(family: GgufFamily, rope: RopeConfig, settings: Settings, config: dict[str, Any]) -> bool:
    if rope.kind != "yarn":
        return rope.kind in ("default", "dynamic", "linear") or (rope.kind == "llama3" and family.rope_tensor)
    scaling = {"rope_type": "yarn", "rope_theta": rope.base, "factor": rope.factor}
    scaling["original_max_position_embeddings"] = rope.original
    usual = rope_of(config | {"rope_scaling": scaling}, settings.head_size, partial=False)
    assert usual is not None
    return np.allclose((*usual.frequencies, usual.amplitude), (*settings.rope.frequencies, settings.rope.amplitude))


def blueprint_of(source: Checkpoint, anatomy: Anatomy) -> Blueprint:
    """For a packed model, or for one that is yet to be converted."""
    family, config = anatomy.architecture.gguf, source.config or {}
    with about(f"{source.label}:"):
        if family is None:
            covered = ", ".join(name for name, architecture in ARCHITECTURES.items() if architecture.gguf)
            raise RoleqError(f"is a {source.model_type} model, and GGUF is written only for {covered}.")
        settings, widths = (
            lean_settings(anatomy, config),
            {half.branches[0].writer.shape for half in anatomy.halves[1::2]},
        )
        if settings is None or len(widths) > 1:
            raise RoleqError(f"its config or shapes are not those of a {family.name} model as llama.cpp runs it.")
        rope = RopeConfig.of(config)
        if not _has_rope(family, rope, settings, config):
            raise RoleqError(f"llama.cpp's {family.name} has no RoPE scaling like its {rope.kind!r}.")
        for site in anatomy.sites:
            if (bias := anatomy.name_of(f"{site.path}.bias")) and not site.path.endswith(family.biased):
                raise RoleqError(f"llama.cpp's {family.name} has no place for {bias!r}.")
    tokenizer = Vocabulary(source)
    with about(f"{source.label}:"):
        tokens = Tokens.of(tokenizer, anatomy.vocabulary)
    padding = least_padding(anatomy, settings, family.square_attention)
    context = min(config["max_position_embeddings"], *settings.windows)
    return Blueprint(anatomy, family, settings, rope, padding, tokens, context)
