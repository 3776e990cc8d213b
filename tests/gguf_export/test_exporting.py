from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader, quants

import roleq_cli
import roleq_cli.hf
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.gguf_export import entries
from roleq_cli.gguf_export.encodings import encode_floats, encode_ternary
from roleq_cli.gguf_export.padding import Span
from tests.conversions import BEST, PAPER, convert
from tests.llama_cpp import log_chances, needs_llama_cpp
from tests.tiny_models import CONTEXT, relative_difference, save_tiny_model, sentences, some_tokens, stock_logits

TERNARY = [GGMLQuantizationType.TQ1_0, GGMLQuantizationType.TQ2_0]
AGREEMENT = 0.04  # llama.cpp rounds activations to 8 bits, and the head has 6
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 100.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("kind", TERNARY)
def test_ternary_blocks_are_those_of_the_gguf_library(kind):
    random = np.random.default_rng(1)
    trits, scales = random.integers(-1, 2, (9, 768), np.int8), random.uniform(0.01, 3, 9).astype(np.float16)
    assert (
        encode_ternary(trits, scales, kind) == quants.quantize(trits * scales[:, None].astype(np.float32), kind)
    ).all()


def test_the_gguf_library_reads_our_six_bit_blocks():
    rows = np.random.default_rng(1).standard_normal((5, 512), np.float32)
    rows[0], rows[1, 40:], rows[2, 7] = 0, 0, 30
    back = quants.dequantize(encode_floats(rows, GGMLQuantizationType.Q6_K), GGMLQuantizationType.Q6_K)
    assert (np.square(back - rows).sum(1) <= 1e-3 * np.square(rows).sum(1)).all()


def uneven(model):
    """Columns of unlike sizes, so that a scale that is not folded shows."""
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.mul_(0.3 + torch.rand(parameter.shape[1]))


def converted(family="llama", recipe=BEST, **options):
    return convert(save_tiny_model(Path("m"), family, edit=uneven, **options), recipe=recipe, target="gguf").output


def disagreement(model, kind="tq2_0"):
    """Between llama.cpp's logits for the exported model, and stock transformers' for the unpacked one."""
    exported = roleq_cli.export(model, type=kind, force=True).output
    tokens, theirs = log_chances(exported, " ".join(sentences(4)), CONTEXT, 3)
    unpacked = roleq_cli.unpack(model, dtype="float32", force=True).output
    ours = stock_logits(unpacked, torch.from_numpy(tokens))[:, CONTEXT // 2 : -1]
    return relative_difference(*(side - side.mean(-1, keepdim=True) for side in (torch.from_numpy(theirs), ours)))


@pytest.fixture
def fine_embedding(monkeypatch):
    """Four bits would hide small faults."""
    monkeypatch.setattr(entries, "EMBEDDING_TYPE", GGMLQuantizationType.Q8_0)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "options", "kind"),
    [
        ("llama", {"rope_parameters": LLAMA3 | SCALED}, "tq1_0"),
        ("llama", {"num_key_value_heads": 4, "head_dim": 64, "recipe": PAPER, "tie_word_embeddings": False}, "tq2_0"),
        ("mistral", {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}, "tq2_0"),
        ("qwen2", {"hidden_size": 96, "num_attention_heads": 6}, "tq1_0"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SCALED}, "tq2_0"),
    ],
)
def test_llama_cpp_gives_our_logits(fine_embedding, family, options, kind):
    assert disagreement(converted(family, **{"head_dim": 16} | options), kind) < AGREEMENT


@needs_llama_cpp
def test_the_agreement_needs_the_permutation_the_biases_and_the_folded_scales(fine_embedding, monkeypatch):
    model, vector, fold = converted(num_key_value_heads=4, head_dim=16), entries._vector, entries.fold_scales

    def unfolded(*arguments):
        scales, grown = fold(*arguments)
        last = list(scales)[-2]
        return scales | {last: (scales[last] / grown).astype(np.float16)}, np.ones_like(grown)

    omissions = [
        (Span, "paired", lambda span, size: span),
        (entries, "_vector", lambda name, values, span=None: vector(name, values * ("up.bias" not in name), span)),
        (entries, "fold_scales", unfolded),
    ]
    assert disagreement(model) < AGREEMENT
    for omission in omissions:
        with monkeypatch.context() as patch:
            patch.setattr(*omission)
            assert disagreement(model) > 2 * AGREEMENT


@needs_llama_cpp
def test_a_model_from_quantize_is_exported_if_its_scales_fold():
    packed = roleq_cli.quantize(save_tiny_model(Path("m"), num_key_value_heads=4, head_dim=16, edit=uneven)).output
    assert disagreement(packed) < AGREEMENT


def test_the_trits_go_over_unchanged_and_the_account_is_the_librarys(roleq):
    model = converted(head_dim=16)
    report, file = roleq("export", model, "--type", "TQ1_0", "--json").json, open_source(model).packed
    tensors = {tensor.name: tensor for tensor in GGUFReader("out.gguf").tensors}
    down = quants.dequantize(tensors["blk.1.ffn_down.weight"].data, GGMLQuantizationType.TQ1_0)
    codes = file.matrix(*file.contents.by_tensor["model.layers.1.mlp.down_proj.weight"]).codes()
    assert (np.sign(down[:48, :80]) == codes).all() and np.count_nonzero(down) == np.count_nonzero(codes)

    total = roleq("account", "out.gguf", "--json").json["total"]
    assert total == report["total"] and total["file_bytes"] == Path("out.gguf").stat().st_size
    assert total["payload_bytes"] + total["scale_bytes"] + total["kept_bytes"] == sum(
        t.n_bytes for t in tensors.values()
    )
    assert total["weights"] == roleq_cli.account(model).bits.weights
    assert 0.8 < report["padding_bytes"] / total["file_bytes"] < 1
    assert "blk.*.attn_q.weight" in roleq("account", "out.gguf").out
    roleq("export", model).refused("already exists")


@pytest.mark.parametrize("length", [0, 3, 30, 3000, -40])
def test_a_cut_gguf_file_is_refused(roleq, length):
    packed = roleq_cli.quantize(save_tiny_model(Path("m"), num_key_value_heads=4)).output
    Path("cut.gguf").write_bytes(roleq_cli.export(packed).output.read_bytes()[:length])
    roleq("account", "cut.gguf").refused("cut.gguf", "cut short")


def test_one_command_converts_and_exports_what_it_foretold():
    two_steps = roleq_cli.export(converted(head_dim=16), "apart/tiny.gguf").output
    report = convert("m", "tiny.gguf", recipe=BEST)
    assert report.costs.block_bits == report.account.block_bits_per_weight
    assert report.costs.file_bytes == pytest.approx(two_steps.stat().st_size, rel=0.03)
    assert Path("tiny.gguf").read_bytes() == two_steps.read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["apart", "m", "out", "tiny.gguf"]


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_with_float_ends_runs_packed_and_unpacked(tied):
    model = converted(tie_word_embeddings=tied)
    unpacked = stock_logits(roleq_cli.unpack(model, dtype="float32").output, some_tokens())
    assert relative_difference(stock_logits(model, some_tokens()), unpacked) < 0.05
    assert relative_difference(unpacked, stock_logits("m", some_tokens())) < 0.9  # unrelated logits differ by 1.4
    assert roleq_cli.verify(model, against="m").ok


def test_a_sliding_window_ends_the_context(roleq):
    assert "context ends at 8 tokens" in roleq("export", converted("mistral")).err
    assert GGUFReader("out.gguf").fields["llama.context_length"].contents() == 8


def test_what_llama_cpp_cannot_hold_is_refused_with_the_command_that_would_do(roleq):
    model = save_tiny_model(Path("my model"))
    roleq("export", model).refused("is not packed", "`roleq convert 'my model' --target gguf`")
    roleq("export", model / "model.safetensors").refused("not a model folder")
    roleq("export", roleq_cli.quantize(model).output).refused("o_proj", "heads that share values", "--target gguf")
    roleq("export", convert(model).output).refused("_proj", "plane", "--target gguf")
    one_plane = replace(PAPER, skipped=frozenset({"planes"}))
    roleq("export", convert(model, recipe=one_plane, axis="row", force=True).output).refused("down_proj", "Hadamard")
    assert not list(Path().glob("*.gguf*"))


@pytest.mark.parametrize(
    ("family", "config", "arguments", "cause"),
    [
        ("gemma", {}, [], "only for llama, mistral, qwen2, qwen3"),
        ("qwen3", {"attention_bias": True}, [], "o_proj.bias"),
        ("qwen2", {"rope_parameters": LLAMA3 | SCALED}, [], "RoPE scaling"),
        ("llama", {"hidden_act": "gelu"}, [], "as llama.cpp runs it"),
        ("llama", {}, ["--axis", "column"], "no column scales"),
        ("llama", {}, ["--size", "1MB"], "one size"),
        ("llama", {}, ["--target", "roleq"], "needs --target gguf"),
    ],
)
def test_convert_refuses_before_any_work_what_export_would(roleq, family, config, arguments, cause):
    roleq("convert", save_tiny_model(Path("m"), family, **config), "-o", "tiny.gguf", *arguments).refused(cause)
    assert [path.name for path in Path().iterdir()] == ["m"]
