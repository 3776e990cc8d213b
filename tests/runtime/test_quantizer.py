import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import roleq_cli
import roleq_cli.hf
from roleq_cli.runtime import loading
from tests.conversions import BEST, convert
from tests.tiny_models import (
    FAMILIES,
    byte_tokenizer,
    relative_difference,
    save_tiny_model,
    sentences,
    some_tokens,
    stock_logits,
)


@pytest.mark.parametrize(
    ("family", "options"), [*((f, {}) for f in FAMILIES), ("mixtral", {"saving": {"save_original_format": False}})]
)
@pytest.mark.parametrize("maker", ["convert", "quantize"])
def test_a_packed_model_loads_packed_and_gives_the_unpacked_logits(tmp_path, family, options, maker):
    folder = save_tiny_model(tmp_path / "m", family, **options)
    convert(folder, recipe=BEST, bits=3.5) if maker == "convert" else roleq_cli.quantize(folder, "out", planes=2)
    ours, expected = stock_logits("out", some_tokens()), stock_logits(roleq_cli.unpack("out").output, some_tokens())
    errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.04  # a near tie may send a token to another expert
    floats = [name for name, p in AutoModelForCausalLM.from_pretrained("out").named_parameters() if p.ndim > 1]
    assert all(
        name.split(".")[-2] in ("gate", "wpe", *(("embed_tokens", "wte", "lm_head") * (maker == "quantize")))
        for name in floats
    )


def test_tensors_that_transformers_renames_take_the_wanted_type_too(tmp_path):
    roleq_cli.quantize(save_tiny_model(tmp_path / "m", "mixtral", dtype=torch.bfloat16), "out")
    model = AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.fixture
def converted(tmp_path):
    return convert(save_tiny_model(tmp_path / "m", dtype=torch.bfloat16)).output


def test_generate_pipeline_and_padded_batches_work(converted):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32), byte_tokenizer()
    prompts = ["a longer prompt", "short"]
    together = model.generate(
        **tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt"), max_new_tokens=4
    )
    for prompt, row in zip(prompts, together, strict=True):
        assert torch.equal(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4)[0, -4:], row[-4:])
    writer = pipeline("text-generation", str(converted), device="cpu")
    assert writer.model.dtype == torch.bfloat16
    assert writer("short", max_new_tokens=4)[0]["generated_text"].startswith("short")
    tokens = some_tokens()
    assert relative_difference(writer.model(tokens).logits.float(), model(tokens).logits) < 0.1


def test_without_our_import_loading_fails(converted):
    load = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(converted)!r})"
    ran = subprocess.run([sys.executable, "-c", load], capture_output=True, text=True)
    assert ran.returncode and "mismatch" in ran.stderr.lower()


def test_every_loader_refuses_a_changed_byte(roleq, converted):
    weights = converted / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    with pytest.raises(roleq_cli.RoleqError, match="checksum"):
        AutoModelForCausalLM.from_pretrained(converted)
    roleq("generate", converted, "a").refused("checksum")


def test_eval_says_how_it_runs_a_model_and_both_ways_agree(roleq, converted, monkeypatch):
    Path("text.txt").write_text("\n".join(sentences(8)), "utf-8")
    dense = roleq("eval", converted, "--text", "text.txt", "--json")
    monkeypatch.setattr(loading, "_LEAST_WORTH_PACKING", 0)
    monkeypatch.setattr(loading, "HAS_AVX2", True)
    packed = roleq("eval", converted, "--text", "text.txt", "--json")
    assert "unpacked" in dense.err and "packed kernels" in packed.err
    assert packed.json["models"][0]["perplexity"] == pytest.approx(dense.json["models"][0]["perplexity"], rel=0.005)
