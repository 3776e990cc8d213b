"""How a conversion's time and memory grow with depth and width, beside the model of cost, and what that projects."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoConfig

from roleq_cli.checkpoint.headers import raw_header
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.checkpoint.tensors import TensorSpec
from roleq_cli.conversion import costs
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.converting import plan_conversion
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import RECIPES, Effort, RecipeName
from roleq_cli.progress import silent
from roleq_cli.runtime.skeleton import empty_model
from tests.benchmarks.harness import ROLEQ, measure, record
from tests.tiny_models import save_tiny_model, sentences

MEASURED = [(2, 256), (8, 256), (2, 1024)]  # blocks and width
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
PROJECTED = {
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 151_936),
    "Llama-3-70B": ("llama", 80, 8192, 28672, 64, 128_256),
}


def measured(folder, blocks, width):
    sizes = dict(zip(_KEYS, (blocks, width, 3 * width, width // 64, 4096), strict=True))
    model = save_tiny_model(folder / "m", dtype=torch.bfloat16, max_position_embeddings=512, **sizes)
    (folder / "text.txt").write_text("\n".join(sentences(900)), "utf-8")
    options = ("--effort", "quick", "--calibration", folder / "text.txt", "--json")
    used, printed = measure(*ROLEQ, "convert", model, "-o", folder / "out", *options)
    estimate = json.loads(printed)["estimate"]
    return used | {"estimated_seconds": estimate["seconds"], "estimated_mib": estimate["memory_bytes"] / 2**20}


def save_empty_model(folder, family, *sizes):
    """Its weights are a hole in the file, since only headers are read."""
    config = AutoConfig.for_model(family, num_key_value_heads=8, **dict(zip(_KEYS, sizes, strict=True)))
    config.save_pretrained(folder)
    specs = [TensorSpec(name, "BF16", tuple(p.shape)) for name, p in empty_model(config).named_parameters()]
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(raw_header(specs, None)) + sum(spec.size for spec in specs))


def projected(folder, shapes):
    save_empty_model(folder, *shapes)
    budget, recipe, figures = Budget.parse(None, None), RECIPES[RecipeName.BEST, Effort.STANDARD], {}
    plan, network = plan_conversion(open_source(folder), recipe, budget, Arithmetic(torch.device("cpu")), silent)
    with patch.object(costs, "_operations_per_second", return_value=1.0):  # there may be no GPU to time
        network.arithmetic = replace(network.arithmetic, device=torch.device("cuda"), frugal=True)
        for text, writes_text in (("own text", True), ("given text", False)):
            found = costs.estimate(plan, budget, network, writes_text, 1)
            figures[text] = {key: value for key, value in vars(found).items() if key.endswith("bytes")}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-project", action="store_true", help="convert nothing")
    options, figures = parser.parse_args(), {}
    for name, shapes in PROJECTED.items():
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = projected(Path(folder), shapes)
    for blocks, width in () if options.only_project else MEASURED:
        with tempfile.TemporaryDirectory() as folder:
            figures[f"{blocks} blocks of width {width}"] = measured(Path(folder), blocks, width)
    record("growth", figures, seeds=[42])


if __name__ == "__main__":
    main()
