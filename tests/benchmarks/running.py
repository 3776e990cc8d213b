"""Tokens a second on two threads, beside the peers' llama-bench on the same model.

MODEL is SmolLM2-1.7B-Instruct converted at 1.69 bits. LLAMA_CPP and IK_LLAMA_CPP name folders of native
builds' programs, and --gguf a folder with that model as TYPE.gguf. Parts are recorded one by one.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from roleq_cli.checkpoint.sources import open_source
from roleq_cli.runtime.decoder import lean_decoder
from tests.benchmarks.conversion import LARGE, SMALL
from tests.benchmarks.harness import ROLEQ, measure, median_run, peer, record, target
from tests.benchmarks.limits import THREADS, kernel_shares

PROMPT, NEW, LONG = 128, 32, 4096
PEERS = {
    "TQ1_0": "LLAMA_CPP",
    "TQ2_0": "LLAMA_CPP",
    "Q4_0": "LLAMA_CPP",
    "IQ1_BN": "IK_LLAMA_CPP",
    "IQ2_BN": "IK_LLAMA_CPP",
}
SHARE_OF_LIMIT = 0.85
ROUNDS = 3  # a shared host has slow spells, so the engines take turns and each keeps its best
# Real text, since the number of terms that an activation needs depends on it.
WORDS = (
    "The sky looks blue because air scatters short waves of sunlight more strongly than long ones, as Rayleigh showed. "
)

THROUGH_TRANSFORMERS = """
import sys, time, torch, transformers, roleq_cli.hf
torch.set_num_threads(2)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
def seconds(count):
    start = time.perf_counter()
    model.generate(torch.tensor([[504]]), min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return time.perf_counter() - start
seconds(2)
print(int(sys.argv[3]) / seconds(int(sys.argv[3])))
"""


def tokens_of(source, count):
    from roleq_cli.runtime.vocabulary import Vocabulary

    return Vocabulary(source).tokenizer.encode(WORDS * (count // 10)).ids[:count]


def ours(model, depth=0, repeats=3):
    """As llama-bench does it: a prompt from nothing, and new tokens after `depth` others."""
    source = open_source(model)
    decoder, tokens, rates = lean_decoder(source, THREADS), tokens_of(source, depth + PROMPT + 10), []
    decoder.logits(tokens[:7])
    for repeat in range(repeats):
        start = time.perf_counter()
        decoder.logits(tokens[1 + repeat :][: depth or PROMPT])
        middle, before = time.perf_counter(), tokens[1 + repeat :]
        for length in range(depth + 1, depth + NEW + 1):
            decoder.logits(before[:length])
        rates.append(((depth or PROMPT) / (middle - start), NEW / (time.perf_counter() - middle)))
    held = sum(array.nbytes for array in (*decoder.store, *decoder.model) if isinstance(array, np.ndarray))
    prompt, decode = map(statistics.median, zip(*rates, strict=True))
    return {"prompt": prompt, "decode": decode, "weights over file": held / source.size}


def theirs(kind, variable, folder, *arguments):
    if not (program := peer(variable, "llama-bench")) or not folder:
        return None
    repacked = ("-rtr", 1) if variable.startswith("IK") else ()
    arguments = arguments or ("-p", PROMPT, "-n", NEW, "-r", 1)
    runs = json.loads(
        measure(program, "-m", folder / f"{kind}.gguf", "-t", THREADS, *repacked, *arguments, "-o", "json")[1]
    )
    return {"decode" if run["n_gen"] else "prompt": run["avg_ts"] for run in runs}


def headline(options):
    source, rounds = open_source(options.model), []
    for _ in range(ROUNDS):
        rates = {kind: theirs(kind, variable, options.gguf) for kind, variable in PEERS.items()}
        rounds.append(rates | {"roleq": ours(options.model, repeats=2), "limits": kernel_shares()})
    peers = {
        name: {key: max(one[name][key] for one in rounds) for key in figures}
        for name, figures in rounds[0].items()
        if figures
    }
    found, limits = peers.pop("roleq"), peers.pop("limits")
    first = median_run(*ROLEQ, "generate", options.model, "Why is the sky blue?", "--max-tokens", 1)
    trits = sum(sum(m.layout.plane_units) * m.layout.unit_length for m in source.packed.contents.matrices if m.in_block)
    most = {
        "decode": limits["memory GB/s"] * 1e9 / source.size,
        "prompt": limits["arithmetic G products/s"] * 1e9 / trits,
    }
    targets = {
        "weights over file": target(found["weights over file"], at_most=1.08),
        "first token": target(first["seconds"], at_most=3),
    }
    for job, ratio, kinds in (
        ("decode", 2, ("TQ1_0", "IQ1_BN")),
        ("decode", 1.2, ("TQ2_0", "IQ2_BN")),
        ("prompt", 1.5, PEERS),
    ):
        if best := max((peers[kind][job] for kind in kinds if kind in peers), default=0):
            wanted = min(ratio, SHARE_OF_LIMIT * most[job] / best)
            targets[f"{job}, times the best of {', '.join(kinds)}"] = target(found[job] / best, at_least=wanted)
    return {
        "limits": limits,
        "at the limits": most,
        "roleq": found,
        "peers": peers,
        "cold start": first,
        "targets": targets,
    }


def through_transformers(options):
    def rate(model, dtype, count):
        return float(measure(sys.executable, "-c", THROUGH_TRANSFORMERS, model, dtype, count)[1])

    packed = {dtype: rate(options.model, dtype, NEW) for dtype in ("bfloat16", "float32")}
    original = {dtype: rate(LARGE, dtype, 8) for dtype in ("bfloat16", "float32")}
    return {
        "packed": packed,
        "original": original,
        "ratio": target(packed["bfloat16"] / max(original.values()), at_least=3),
    }


def other_sizes(options):
    from tests.benchmarks.stand_ins import write_stand_in

    figures = {"Q2_K": theirs("Q2_K", "LLAMA_CPP", options.gguf)}
    for model, bits in ((LARGE, 2.4), (LARGE, 2.93), (SMALL, 1.69), ("HuggingFaceTB/SmolLM2-360M-Instruct", 1.69)):
        with tempfile.TemporaryDirectory() as scratch:
            figures[f"{model} at {bits} bits"] = ours(write_stand_in(model, bits, Path(scratch) / "m"))
    return figures


def long_context(options):
    peer_rates = theirs("TQ2_0", "LLAMA_CPP", options.gguf, "-p", 0, "-n", NEW, "-d", LONG, "-r", 1)
    return {"roleq": ours(options.model, LONG, repeats=1), "TQ2_0": peer_rates}


def accuracy(options):
    import torch

    from roleq_cli.evaluation.scoring import predict, score
    from roleq_cli.runtime.loading import load_dense, load_packed
    from roleq_cli.runtime.stock_parts import load_tokenizer

    source = open_source(options.model)
    window = torch.tensor([load_tokenizer(source)(options.text.read_text("utf-8")[:20_000]).input_ids[:2048]])
    packed, dense = (
        score(predict(load(), window, lambda done: None), None).perplexity
        for load in (lambda: load_packed(source), lambda: load_dense(source, torch.device("cpu")))
    )
    return {"packed": packed, "unpacked": dense, "difference": target(abs(packed / dense - 1), at_most=0.005)}


PARTS = {part.__name__: part for part in (headline, through_transformers, other_sizes, long_context, accuracy)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--text", type=Path, help="wikitext2-test.txt, for the part `accuracy`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    for part in options.parts:
        record(f"running/{part}", PARTS[part](options), seeds=[42])


if __name__ == "__main__":
    main()
