"""The table of model families: where each keeps its matrices, and what they do."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from roleq_cli.ternary.roles import Role


@dataclass(frozen=True)
class GgufFamily:
    """How llama.cpp runs a family."""

    name: str
    biased: tuple[str, ...]  # the matrices whose biases it adds
    pairs_neighbours: bool = False  # its RoPE turns neighbouring rows of Q and K, and not a head's two halves
    rope_tensor: bool = False  # it can take a divisor for each frequency
    square_attention: bool = False  # the heads together must be as wide as the stream


@dataclass(frozen=True)
class Architecture:
    """Names are those of transformers' modules. `*` stands for an expert's number."""

    trunk: str = "model"
    blocks: str = "layers"
    embedding: str = "embed_tokens"
    positions: str | None = None
    final_norm: str = "norm"
    tied_by_default: bool = False

    attention_norm: str = "input_layernorm"
    attention_readers: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_writer: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_readers: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_writer: str = "mlp.down_proj"
    output_norms: tuple[str, str] | None = None  # after the attention and after the MLP
    transposed: bool = False  # the blocks' matrices are stored [in, out]

    # A mixture's module as checkpoints name it, and its experts' gate, up and down matrices.
    mixture: str | None = None
    expert_matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    gain_offset: int = 0  # a norm multiplies by its stored gain plus this
    fixed_stream: str | None = None  # why the residual stream cannot be rotated, if it cannot
    # For the families that the lean decoder runs: the config's settings where it leaves them out.
    lean_defaults: tuple[tuple[str, object], ...] | None = None
    slides: bool | str = True  # whether it heeds a `sliding_window`, or the config's switch that says so
    gguf: GgufFamily | None = None

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Role, bool]]:
        def in_block(*names: str) -> str:
            either = "|".join(re.escape(name).replace(r"\*", r"\d+") for name in names)
            return rf"(.+\.)?{self.blocks}\.\d+\.({either})"

        def weights(*modules: str) -> list[str]:
            return [f"{module}.weight" for module in modules]

        gate, up, down = (f"{self.mixture}.experts.*.{name}" for name in self.expert_matrices)
        outside = "|".join(filter(None, (self.embedding, self.positions, "lm_head", "score", "classifier")))
        patterns = [
            (in_block(*weights(*self.attention_readers, *self.mlp_readers, gate, up)), Role.READER, False),
            (in_block(*weights(self.attention_writer, self.mlp_writer, down)), Role.WRITER, False),
            (in_block("mlp.experts.gate_up_proj", f"{self.mixture}.experts.gate_up_proj"), Role.READER, True),
            (in_block("mlp.experts.down_proj", f"{self.mixture}.experts.down_proj"), Role.WRITER, True),
            (in_block(*weights("mlp.gate", f"{self.mixture}.gate")), Role.KEEP, False),
            (rf"(.+\.)?({outside})\.weight", Role.KEEP, False),
        ]
        return [(re.compile(pattern), role, stack) for pattern, role, stack in patterns]

    def role_of(self, name: str) -> tuple[Role, bool] | None:
        """A tensor's role and whether it is a stack of experts, if the table knows it."""
        return next(((role, stack) for pattern, role, stack in self._patterns if pattern.fullmatch(name)), None)


_LLAMA = Architecture()
_QWEN = replace(
    _LLAMA, lean_defaults=(("sliding_window", 4096), ("max_window_layers", 28)), slides="use_sliding_window"
)
_GGUF_LLAMA = GgufFamily("llama", ("_proj",), pairs_neighbours=True, rope_tensor=True)
_QKV = ("q_proj", "k_proj", "v_proj")
_GEMMA = replace(_LLAMA, tied_by_default=True, gain_offset=1)
_LATER_GEMMA = replace(
    _GEMMA,
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    fixed_stream="norms with gains follow its writers",
)

ARCHITECTURES = {
    "llama": replace(_LLAMA, lean_defaults=(), slides=False, gguf=_GGUF_LLAMA),
    "mistral": replace(_LLAMA, lean_defaults=(("sliding_window", 4096),), gguf=_GGUF_LLAMA),
    "qwen2": replace(_QWEN, gguf=GgufFamily("qwen2", _QKV, square_attention=True)),
    "qwen3": replace(_QWEN, gguf=GgufFamily("qwen3", _QKV)),
    "gemma": _GEMMA,
    "gemma2": _LATER_GEMMA,
    "gemma3_text": _LATER_GEMMA,
    "phi3": replace(
        _LLAMA, attention_readers=("self_attn.qkv_proj",), mlp_readers=("mlp.gate_up_proj",), lean_defaults=()
    ),
    "mixtral": replace(_LLAMA, mixture="block_sparse_moe", expert_matrices=("w1", "w3", "w2")),
    "qwen3_moe": replace(_LLAMA, mixture="mlp"),
    "gpt2": Architecture(
        trunk="transformer",
        blocks="h",
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        tied_by_default=True,
        attention_norm="ln_1",
        attention_readers=("attn.c_attn",),
        attention_writer="attn.c_proj",
        mlp_norm="ln_2",
        mlp_readers=("mlp.c_fc",),
        mlp_writer="mlp.c_proj",
        transposed=True,
        fixed_stream="its layer norms subtract the mean",
    ),
}
