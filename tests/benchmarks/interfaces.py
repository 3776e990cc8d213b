"""Seconds for each job through the command line, Python and transformers, on models that nothing was tuned to.

Python's are those of a second call. `--text` is any text of a few thousand words.
"""

import argparse
import shutil
import tempfile
import timeit
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import roleq_cli
import roleq_cli.hf
from roleq_cli.checkpoint.sources import open_source
from tests.benchmarks.harness import ROLEQ, measure, record
from tests.benchmarks.stand_ins import write_stand_in

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")


def seconds(job):
    return timeit.repeat(job, number=1, repeat=2)[1]


def both_ways(command, *arguments, **options):
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    python = seconds(lambda: getattr(roleq_cli, command)(*arguments, **options))
    line = measure(*ROLEQ, command, *arguments, *(part for part in flags if part is not True))[0]
    return {"command line": line["seconds"], "Python": python}


def in_transformers(folder):
    model, prompt = AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), torch.arange(512).view(4, 128)

    def write(tokens):
        return lambda: model.generate(tokens, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0)

    return {
        "load": seconds(lambda: AutoModelForCausalLM.from_pretrained(folder, dtype="float32")),
        "16 tokens": seconds(write(prompt[:1, :1])),
        "16 tokens after 4 prompts of 128": seconds(write(prompt)),
    }


def timed(model, scratch, text):
    source, plain = open_source(model), scratch / "plain"
    converted, scoring = write_stand_in(model, 2.93, scratch / "converted"), {"text": text, "windows": 1}
    writing = {"max_tokens": 16, "ignore_eos": True}
    figures = {
        "copying the source": seconds(lambda: shutil.copy(source.files[0].path, scratch / "copy")),
        "quantize": both_ways("quantize", source.path, output=plain, axis="row", force=True),
        "account": both_ways("account", plain),
        "verify": both_ways("verify", plain),
        "verify --against": both_ways("verify", plain, against=source.path),
        "unpack": both_ways("unpack", plain, output=scratch / "dense", force=True),
        "unpack, converted": both_ways("unpack", converted, output=scratch / "dense", force=True),
        "convert --dry-run": both_ways("convert", source.path, dry_run=True),
        "generate": both_ways("generate", converted, "Why is the sky blue?", **writing),
        "generate, quantized": both_ways("generate", plain, "Why is the sky blue?", **writing),
        "eval": both_ways("eval", converted, context=1024, **scoring),
        "eval, original": both_ways("eval", source.path, context=1024, **scoring),
        "transformers": in_transformers(converted),
        "transformers, original": in_transformers(source.path),
    }
    if source.architecture.gguf:
        figures["export"] = both_ways("export", plain, output=scratch / "model.gguf", force=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    options, figures = parser.parse_args(), {}
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            figures[model] = timed(model, Path(scratch), options.text)
    record("interfaces", figures, seeds=[42])


if __name__ == "__main__":
    main()
