"""Whole conversions through the command line: time, memory, perplexity and tasks.

Each named run is converted into --models unless it lies there already, scored, and recorded on its own.
--data names a folder with c4-sample.txt, wikitext2-test.txt and tasks/.
"""

import argparse
import json
from pathlib import Path

from tests.benchmarks.harness import RESULTS, ROLEQ, commit, measure, record, target

SMALL, MIDDLE, LARGE = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M-Instruct", "1.7B-Instruct"))
# model, windows, recipe, effort, bits (None for --target gguf), and the limits on perplexity, minutes and GiB
RUNS = {
    "135m-original": (SMALL, 8, None, None, None, (13.76 * 1.005, None, None)),
    "135m-paper-quick": (SMALL, 8, "paper", "quick", 1.65, (120, 10, None)),
    "135m-paper-standard": (SMALL, 8, "paper", "standard", 1.65, (80, 60, None)),
    "135m-paper-standard-2.2": (SMALL, 8, "paper", "standard", 2.2, (None, 60, None)),
    "135m-best-standard": (SMALL, 8, "best", "standard", 1.65, (64.5 / 2, 60, None)),
    "135m-best-standard-2.2": (SMALL, 8, "best", "standard", 2.2, ((32.16 + 13.76) / 2, 60, None)),
    "135m-instruct-c4": (f"{SMALL}-Instruct", 8, "best", "quick", 2.93, (None, 10, None)),
    "135m-instruct-gguf": (f"{SMALL}-Instruct", 8, "best", "quick", None, (None, 10, None)),
    "135m-instruct-own-text": (f"{SMALL}-Instruct", 8, "best", "quick", 2.93, (None, None, None)),
    "360m-paper-quick": (MIDDLE, 4, "paper", "quick", 2.2, (None, None, None)),
    "360m-best-quick": (MIDDLE, 4, "best", "quick", 2.2, (None, None, None)),
    "1.7b-paper-quick": (LARGE, 4, "paper", "quick", 1.69, (100, 120, 10)),
    "1.7b-best-quick": (LARGE, 4, "best", "quick", 1.69, (32, 120, 10)),
    "1.7b-best-quick-2.4": (LARGE, 4, "best", "quick", 2.4, (14.6, 120, 10)),
    "1.7b-best-quick-2.93": (LARGE, 4, "best", "quick", 2.93, (12.3, 120, 10)),
    "1.7b-gguf": (LARGE, 4, "best", "quick", None, (65.2, 120, 10)),
}
QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name three fruits.",
    "How do I boil an egg?",
    "What is 12 plus 30?",
    "Who wrote Romeo and Juliet?",
    "Give me one tip for sleeping better.",
    "Write a Python function that adds two numbers.",
    "How many days are in a week?",
    "What should I take with me on a rainy day?",
)


def answer(model, question):
    reply = json.loads(measure(*ROLEQ, "generate", model, question, "--max-tokens", 500, "--json")[1])
    return {key: reply[key] for key in ("text", "stop_reason")}


def scores(*arguments):
    return json.loads(measure(*ROLEQ, "eval", *arguments, "--json")[1])["models"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--tasks", type=int, metavar="N", help="add N questions of each task to a recorded run")
    parser.add_argument("--answers", action="store_true", help="add replies to a few questions to a recorded run")
    parser.add_argument("--code", action="store_true", help="add the perplexity on Python's own argparse.py")
    options = parser.parse_args()
    for name in options.runs:
        model, windows, recipe, effort, bits, (perplexity, minutes, gib) = RUNS[name]
        output, saved = options.models / name if recipe else model, RESULTS / f"conversion/{name}.json"
        earlier = json.loads(saved.read_text()) if saved.exists() else {}
        figures, at_commit = earlier.get("figures", {}), earlier.get("commit")
        if recipe and not output.exists():
            settings = ["--recipe", recipe, "--effort", effort, *(("--bits", bits) if bits else ("--target", "gguf"))]
            settings += [] if name.endswith("own-text") else ["--calibration", options.data / "c4-sample.txt"]
            at_commit, (used, printed) = (
                commit(),
                measure(*ROLEQ, "convert", model, "-o", output, *settings, "--json", quiet=False),
            )
            report = json.loads(printed)
            figures = {"process": used, "estimate": report["estimate"], "held_out_kl": report["held_out_kl"]}
            figures["minutes"] = target(used["seconds"] / 60, at_most=minutes) if minutes else used["seconds"] / 60
            figures |= {"GiB": target(used["peak_mib"] / 1024, at_most=gib)} if gib else {}
            record(f"conversion/{name}", figures, seeds=[42], at_commit=at_commit)
        if options.tasks:
            figures["questions"] = options.tasks
            figures["tasks"] = scores(output, "--tasks", options.data / "tasks", "--limit", options.tasks)["tasks"]
        elif options.code:
            figures["code_perplexity"] = scores(output, "--text", argparse.__file__, "--windows", 2)["perplexity"]
        elif options.answers:
            figures["answers"] = {question: answer(output, question) for question in QUESTIONS}
        else:
            found = scores(output, "--text", options.data / "wikitext2-test.txt", "--windows", windows)
            figures |= {key: found[key] for key in ("bits_per_weight", "file_bytes", "windows")}
            figures["perplexity"] = (
                target(found["perplexity"], at_most=perplexity) if perplexity else found["perplexity"]
            )
        record(f"conversion/{name}", figures, seeds=[42], at_commit=at_commit)


if __name__ == "__main__":
    main()
