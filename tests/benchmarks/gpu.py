"""On a GPU, with random weights of Qwen3-8B's shapes: the fit, one token's products, decoding and a conversion."""

import argparse
import tempfile
import time
import timeit
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import roleq_cli
import roleq_cli.hf
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.recipes import RECIPES
from roleq_cli.runtime.device_product import DeviceMatrix
from roleq_cli.runtime.storing import Entry, build_stores
from roleq_cli.ternary.triton_fit import fit_and_pack
from roleq_cli.ternary.workers import Workers
from tests.benchmarks.fit import sorted_fit
from tests.benchmarks.growth import PROJECTED, save_empty_model
from tests.benchmarks.harness import record, target
from tests.benchmarks.stand_ins import write_stand_in
from tests.tiny_models import byte_tokenizer, sentences

_, BLOCKS, WIDTH, HIDDEN, *_ = SHAPES = PROJECTED["Qwen3-8B"]
BLOCK = [
    *(("reader", (rows, WIDTH)) for rows in (WIDTH, 1024, 1024, HIDDEN, HIDDEN)),
    *(("writer", (WIDTH, columns)) for columns in (WIDTH, HIDDEN)),
]
TIMED_BLOCKS, TIMED_STEPS = 2, 4
# The work that does not grow with the number of blocks.
ONCE = (
    "converting.read_calibration",
    "converting.estimate",
    "rotation_learning.descend",
    "rotation._rotate_ends",
    "sensitivity._final_gradient",
    "pipeline.pack_ends",
)


def least_seconds(work, repeat=10):
    return min(timeit.repeat(lambda: (work(), torch.cuda.synchronize()), number=1, repeat=repeat))


def random_blocks(count):
    return [(role, (torch.randn(shape, device="cuda") / 50).bfloat16()) for role, shape in BLOCK * count]


def fit(folder):
    block = random_blocks(1)
    ways = {
        "fit, into the host's memory": roleq_cli.fit,
        "its kernels alone": lambda weights, role: fit_and_pack(weights, role == "reader"),
        "torch.sort, without packing": sorted_fit,
    }
    billions = sum(weights.numel() for _, weights in block) / 1e9
    rates = {
        name: billions / least_seconds(lambda way=way: [way(weights, role) for role, weights in block])
        for name, way in ways.items()
    }
    return {"billion weights a second": rates, "fit": target(next(iter(rates.values())), at_least=50)}


def replayed(work):
    """As a CUDA graph, which leaves out Python's time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def products(folder, blocks=6):
    """Several blocks, or their trits would stay in the cache."""
    dense = random_blocks(blocks)
    matrices = [roleq_cli.fit(weights, role) for role, weights in dense]
    with Workers() as pool:
        stores = build_stores([[Entry(m.layout, lambda m=m: m)] for m in matrices], pool)
    inputs = {length: torch.randn(1, length, device="cuda").bfloat16() for length in (WIDTH, HIDDEN)}
    ours = [
        partial(DeviceMatrix(store, inputs[WIDTH].device).product, inputs[m.shape[1]])
        for store, m in zip(stores, matrices, strict=True)
    ]
    theirs = [partial(torch.nn.functional.linear, inputs[w.shape[1]], w) for _, w in dense]
    times = {}
    for name, calls in (("roleq", ours), ("bfloat16", theirs)):
        for how, wrap in (("called", lambda work: work), ("replayed", replayed)):
            times[f"{name}, {how}"] = least_seconds(wrap(lambda calls=calls: [call() for call in calls])) / blocks * 1e6
    ratio = times["bfloat16, replayed"] / times["roleq, replayed"]
    return {"microseconds a block": times, "ratio": target(ratio, at_least=4)}


def decoding(folder, new_tokens=32):
    save_empty_model(folder / "m", *SHAPES)
    packed, figures = write_stand_in(folder / "m", 2.93, folder / "packed"), {}
    for name in ("roleq at 2.93 bits", "bfloat16"):
        if name == "bfloat16":
            with torch.device("cuda"):
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "m"), dtype=torch.bfloat16)
        else:
            model = AutoModelForCausalLM.from_pretrained(packed, dtype=torch.bfloat16).to("cuda")
        prompt = torch.randint(1000, (1, 512), device="cuda")
        torch.cuda.reset_peak_memory_stats()
        write = partial(model.generate, prompt[:, :1], min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        figures[name] = {
            "decoding, tokens a second": new_tokens / least_seconds(partial(write, do_sample=False), 3),
            "a prompt, tokens a second": 512 / least_seconds(partial(model.generate, prompt, max_new_tokens=1), 3),
            "GB": torch.cuda.max_memory_allocated() / 1e9,
        }
        del model, write
    return figures


def save_random_blocks(folder):
    save_empty_model(folder, SHAPES[0], TIMED_BLOCKS, *SHAPES[2:])
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    byte_tokenizer(None).save_pretrained(folder)
    return folder


def conversion(folder, recipe="paper"):
    """A few blocks with the paper's amount of text. The student goes round them until it is as deep as the 8B."""
    whole, seconds, final_states = RECIPES[recipe, "thorough"], Counter(), Network.final_states
    model, text = save_random_blocks(folder / "m"), folder / "text.txt"
    text.write_text("\n".join(sentences(8 * whole.text_windows)), "utf-8")

    def timed(name, function):
        def call(*arguments):
            start, result = time.perf_counter(), function(*arguments)
            torch.cuda.synchronize()
            # Each block learns its own r2.
            seconds[name] += (time.perf_counter() - start) * (name != ONCE[2] or result.ndim == 2)
            steps.extend([time.perf_counter() - start] * name.endswith("add_gradients"))
            return result

        return call

    def deepened(network, stream):
        with patch.dict(vars(network.anatomy), halves=network.anatomy.halves * (BLOCKS // TIMED_BLOCKS)):
            return final_states(network, stream)

    deep, steps = ("pipeline.distill", "pipeline.mean_divergence"), []
    with ExitStack() as stack:
        stack.enter_context(patch.object(Network, "final_states", deepened))
        for name in (*ONCE, *deep, "distillation.add_gradients"):
            path = f"roleq_cli.conversion.{name}"
            stack.enter_context(patch(path, timed(name, resolve_name(path))))
        torch.cuda.reset_peak_memory_stats()
        options = {"bits": 2.16, "calibration": text, "recipe": replace(whole, steps=TIMED_STEPS)}
        timed("all", lambda: roleq_cli.convert(model, folder / "out", **options))()
    once, step = sum(seconds[name] for name in (*ONCE, *deep)), sum(steps[1:]) / len(steps[1:])
    block = (seconds["all"] - once) / TIMED_BLOCKS
    minutes = (once + BLOCKS * block + (whole.steps - TIMED_STEPS) * step) / 60
    figures = {"seconds": dict(seconds) | {"once": once, "a block": block, "a step": step}}
    return figures | {"GB": torch.cuda.max_memory_allocated() / 1e9, "projected minutes": target(minutes, at_most=30)}


def main():
    parts = {part.__name__: part for part in (fit, products, decoding, conversion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        torch.manual_seed(42)
        with tempfile.TemporaryDirectory() as folder:
            record(f"gpu/{name}", parts[name](Path(folder)), seeds=[42], device="cuda")


if __name__ == "__main__":
    main()
