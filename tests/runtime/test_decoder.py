import json

import numpy as np
import pytest
import torch

import roleq_cli
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.runtime.decoder import lean_decoder
from roleq_cli.runtime.stock_engine import StockEngine
from tests.conversions import BEST, convert
from tests.tiny_models import edit_config, relative_difference, save_tiny_model, some_tokens, stock_logits

ORIGINAL = {"original_max_position_embeddings": 16}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 5.0],
    "partial_rotary_factor": 0.5,
}
CASES = {
    "llama with biases": ("llama", {}),
    "llama, untied, wide heads": ("llama", {"tie_word_embeddings": False, "head_dim": 72, "num_key_value_heads": 4}),
    "llama3 rope": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 50.0,
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 2.0,
            }
            | ORIGINAL
        },
    ),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral": ("mistral", {"max_position_embeddings": 400, "sliding_window": 70}),
    "mistral, alternating": ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 12}),
    "qwen2, sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3, yarn": (
        "qwen3",
        {
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 20.0, "factor": 2.0} | ORIGINAL,
        },
    ),
    "phi3, longrope": ("phi3", {"rope_parameters": LONG} | ORIGINAL),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_stock_transformers(tmp_path, case):
    family, changes = CASES[case]
    convert(save_tiny_model(tmp_path / "m", family, **changes), recipe=BEST, bits=3.5, skip="distillation")
    unpacked, longest = roleq_cli.unpack("out").output, changes.get("max_position_embeddings", 32)
    precise, usual = (lean_decoder(open_source("out"), precise=precise) for precise in (True, False))
    first, second = some_tokens(2, longest)
    # Token by token, in leaps, to the end of the context, and back to a shared beginning.
    for tokens in (first[:1], first[:2], first[:3], first[:14], first[:-1], first, torch.cat((first[:5], second[:9]))):
        expected = stock_logits(unpacked, tokens[None])[0, -1]
        assert relative_difference(torch.tensor(precise.logits(tokens.tolist())), expected) < 1e-3
        assert relative_difference(torch.tensor(usual.logits(tokens.tolist())), expected) < 0.08


@pytest.mark.parametrize(
    ("dtype", "tied", "made_by"),
    [("float32", True, "convert"), ("bfloat16", True, "quantize"), ("float16", False, "quantize")],
)
def test_an_embedding_and_a_head_in_floats_give_the_logits_of_stock_transformers(tmp_path, dtype, tied, made_by):
    save_tiny_model(tmp_path / "m", dtype=getattr(torch, dtype), tie_word_embeddings=tied, max_position_embeddings=200)
    if made_by == "convert":
        convert("m", target="gguf", skip="distillation")
    else:
        roleq_cli.quantize("m", "out")
    decoder, (tokens,) = lean_decoder(open_source("out"), precise=True), some_tokens(1, 200)
    expected = stock_logits(roleq_cli.unpack("out", dtype="float32").output, tokens[None])[0]
    for length in (1, 2, 200):
        assert relative_difference(torch.tensor(decoder.logits(tokens[:length].tolist())), expected[length - 1]) < 1e-3


def test_a_config_in_the_older_style_gives_the_same_logits(tmp_path):
    convert(save_tiny_model(tmp_path / "m", *CASES["llama3 rope"][:1], **CASES["llama3 rope"][1]))
    expected, config = (
        lean_decoder(open_source("out")).logits(range(20)),
        json.loads((tmp_path / "out/config.json").read_text()),
    )
    scaling = config["rope_parameters"]
    edit_config(tmp_path / "out", rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    np.testing.assert_array_equal(lean_decoder(open_source("out")).logits(range(20)), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "novel"}},
        {"num_key_value_heads": 4},
        {"num_hidden_layers": 9},
        {"rms_norm_eps": None},
    ],
)
def test_what_the_kernels_would_get_wrong_is_left_to_transformers(tmp_path, change):
    convert(save_tiny_model(tmp_path / "m"))
    edit_config(tmp_path / "out", **change)
    assert lean_decoder(open_source("out")) is None


@pytest.mark.parametrize("case", ["phi3, longrope", "mistral, alternating"])
def test_the_engine_for_other_models_gives_the_logits_of_a_whole_pass(tmp_path, case):
    family, changes = CASES[case]
    engine, (tokens,) = StockEngine(open_source(save_tiny_model(tmp_path / "m", family, **changes)), 1), some_tokens(1)
    for length in (14, 16, 17, 20):
        expected = stock_logits("m", tokens[None, :length])[0, -1]
        assert relative_difference(torch.tensor(engine.logits(tokens[:length].tolist())), expected) < 1e-4
