"""The settings of a dense Llama-like model, for the lean decoder and for export."""

from dataclasses import dataclass
from typing import Any

from roleq_cli.checkpoint.anatomy import Anatomy
from roleq_cli.runtime.rope import Rope, rope_of


@dataclass(frozen=True)
class Settings:
    heads: int
    value_heads: int
    head_size: int
    epsilon: float
    windows: list[int]
    rope: Rope


def _windows(config: dict[str, Any], switch: bool | str) -> list[int]:
    """How far back each block attends."""
    blocks, longest = config["num_hidden_layers"], config["max_position_embeddings"]
    if not (window := config.get("sliding_window")) or not (config.get(switch) if isinstance(switch, str) else switch):
        return [longest] * blocks
    kinds, first = config.get("layer_types") or [None] * blocks, config.get("max_window_layers", 0)
    slides = [kind == "sliding_attention" if kind else block >= first for block, kind in enumerate(kinds)]
    return [window if sliding else longest for sliding in slides]


def lean_settings(anatomy: Anatomy, given: dict[str, Any]) -> Settings | None:
    """None unless the config and the shapes are as the kernels take them, which check no bounds."""
    config: dict[str, Any] = dict(anatomy.architecture.lean_defaults or ()) | given
    attention, width = anatomy.halves[0].branches[0], anatomy.width
    try:
        heads = config["num_attention_heads"]
        value_heads, size = config.get("num_key_value_heads") or heads, attention.writer.shape[1] // heads
        rope = rope_of(config, size, partial=len(attention.readers) == 1)
        windows, epsilon = _windows(config, anatomy.architecture.slides), float(config["rms_norm_eps"])
        if not all(type(count) is int and count > 0 for count in (heads, value_heads, size, *windows)):
            return None
    except KeyError, TypeError, ValueError, ArithmeticError, AttributeError:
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
    return Settings(heads, value_heads, size, epsilon, windows, rope)
