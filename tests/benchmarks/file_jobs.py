"""The four file commands on a real model, beside llama-quantize.

LLAMA_CPP names the folder of a native build's programs, and --gguf the same model as a bfloat16 GGUF file.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from roleq_cli.checkpoint.sources import open_source
from tests.benchmarks.harness import ROLEQ, measure, median_run, peer, record, target


def write_and_sync(path, count):
    block, start = os.urandom(1 << 24), time.perf_counter()
    with path.open("wb") as file:
        for _ in range(count // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--gguf")
    options = parser.parse_args()
    folder = open_source(options.model).path
    with tempfile.TemporaryDirectory() as scratch:
        out, dense, tiny = (Path(scratch) / name for name in ("packed", "dense", "tiny.safetensors"))
        save_file({"w": np.random.default_rng(42).standard_normal((7, 11), np.float32)}, tiny)

        def run(*arguments, fresh=None):
            return median_run(*ROLEQ, *arguments, before=lambda: fresh and shutil.rmtree(fresh, ignore_errors=True))

        jobs = {
            "quantize by id": run("quantize", options.model, "-o", out, "--threads", 2, fresh=out),
            "quantize": run("quantize", folder, "-o", out, "--threads", 2, fresh=out),
            "verify": run("verify", out),
            "verify --against": run("verify", out, "--against", folder),
            "account": run("account", out),
            "--help": run("--help"),
            "quantize tiny": run("quantize", tiny, "--role", "writer", "--force"),
            "unpack": run("unpack", out, "-o", dense, fresh=dense),
        }
        dense_bytes = json.loads(measure(*ROLEQ, "account", dense, "--json")[1])["total"]["file_bytes"]
        shutil.rmtree(dense)
        os.sync()
        jobs["write and sync"] = {"seconds": write_and_sync(dense, dense_bytes)}
        if (program := peer("LLAMA_CPP", "llama-quantize")) and options.gguf:
            jobs["llama-quantize"] = median_run(program, options.gguf, dense, "TQ1_0", 2, before=dense.unlink)

    seconds = {job: figures["seconds"] for job, figures in jobs.items()}
    streaming = ("quantize", "unpack", "verify --against")
    targets = {
        "peak MiB": target(max(jobs[job]["peak_mib"] for job in streaming), at_most=500),
        "unpack": target(seconds["unpack"], at_most=max(3 * seconds["quantize"], 1.3 * seconds["write and sync"])),
        "verify --against": target(seconds["verify --against"], at_most=3 * seconds["quantize"]),
        "verify": target(seconds["verify"], at_most=1),
        "account": target(seconds["account"], at_most=0.4),
        "--help": target(seconds["--help"], at_most=0.4),
        "quantize tiny": target(seconds["quantize tiny"], at_most=1.2),
    }
    for job in ("quantize", "quantize by id") if "llama-quantize" in jobs else ():
        targets[f"{job}, times llama-quantize"] = target(seconds["llama-quantize"] / seconds[job], at_least=2)
    record("file_jobs", {"model": options.model, "jobs": jobs, "targets": targets}, seeds=[42])


if __name__ == "__main__":
    main()
