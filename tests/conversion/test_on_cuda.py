"""Whole jobs on a GPU, held against the CPU and stock transformers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import roleq_cli
import roleq_cli.hf
from roleq_cli.conversion import converting, work
from tests.conversion.test_converting import Killed, kill_at, weights_of
from tests.conversions import BEST, PAPER, convert
from tests.devices import needs_a_gpu
from tests.tiny_models import FAMILIES, relative_difference, save_tiny_model, sentences, some_tokens, stock_logits

pytestmark = needs_a_gpu


@pytest.fixture
def text():
    Path("text.txt").write_text("\n".join(sentences(40)), "utf-8")
    return "text.txt"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"recipe": BEST}) for family in FAMILIES),
        ("llama", {"recipe": PAPER}),
        ("qwen3_moe", {"recipe": PAPER}),
        ("mistral", {"recipe": BEST, "target": "gguf", "bits": None}),
    ],
)
def test_a_conversion_is_as_good_as_the_cpus_and_runs_packed(tmp_path, text, family, options):
    sizes = {"hidden_size": 256, "intermediate_size": 256} if "target" in options else {}
    model, options = save_tiny_model(tmp_path / "m", family, dtype=torch.bfloat16, **sizes), {"bits": 3.5} | options
    outputs = [convert(model, name, calibration=text, device=name, **options).output for name in ("cpu", "cuda")]
    of_cpu, of_cuda = (s.kl_divergence for s in roleq_cli.eval(outputs, text=text, against=model, device="cpu"))
    assert of_cuda < 1.5 * of_cpu
    (on_cuda,) = roleq_cli.eval("cuda", text=text, against=model, device="cuda")
    assert on_cuda.kl_divergence == pytest.approx(of_cuda, rel=0.1)

    packed = AutoModelForCausalLM.from_pretrained("cuda", dtype=torch.float32).to("cuda")
    unpacked = roleq_cli.unpack("cuda", dtype="float32").output
    for tokens in (some_tokens(), some_tokens(1, 3)):
        assert relative_difference(packed(tokens.cuda()).logits.cpu(), stock_logits(unpacked, tokens)) < 1e-3


@pytest.fixture
def sums_in_a_fixed_order():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_own_text_a_kill_and_little_memory_change_nothing(tmp_path, monkeypatch, sums_in_a_fixed_order):
    model = save_tiny_model(tmp_path / "m", dtype=torch.bfloat16)
    convert(model, "whole", recipe=BEST, device="cuda")
    monkeypatch.setattr(work, "SECONDS_BETWEEN_SAVES", 0)
    for stage in ("writing calibration text", "quantizing blocks", "distilling"):
        with pytest.raises(Killed):
            convert(model, recipe=BEST, device="cuda", progress=kill_at(stage))
    convert(model, recipe=BEST, device="cuda")
    fastest = converting.fastest_arithmetic
    monkeypatch.setattr(converting, "fastest_arithmetic", lambda device: replace(fastest(device), frugal=True))
    convert(model, "frugal", recipe=BEST, device="cuda")
    assert weights_of("out") == weights_of("frugal") == weights_of("whole")
