"""Whether two workers under torchrun make as good a model of SmolLM2-135M as one process does with three seeds."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import roleq_cli
from roleq_cli.conversion.recipes import RECIPES, Effort, RecipeName
from tests.benchmarks.conversion import SMALL
from tests.benchmarks.harness import measure, record, target

SEEDS = (42, 43, 44)
# Steps have two windows, so that two workers learn from no more text than one.
RECIPE = replace(
    RECIPES[RecipeName.BEST, Effort.QUICK], text_windows=24, ranking_windows=4, openings=256, steps=4, step_windows=2
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="c4-sample.txt, whose end is held out")
    parser.add_argument("--only-convert", nargs=2, metavar=("OUTPUT", "SEED"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_convert:
        output, seed = options.only_convert
        roleq_cli.convert(SMALL, output, bits=2.2, recipe=RECIPE, calibration=options.text, seed=int(seed))
        return
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    runs = {f"seed {seed}": ((), seed) for seed in SEEDS} | {"two workers": (torchrun, SEEDS[0])}
    with tempfile.TemporaryDirectory() as scratch:
        figures, held_out = {}, Path(scratch) / "held-out.txt"
        held_out.write_text(options.text.read_text("utf-8")[-40_000:], "utf-8")
        for name, (launcher, seed) in runs.items():
            arguments = ("--text", options.text, "--only-convert", Path(scratch) / name, seed)
            figures[name] = measure(sys.executable, *launcher, "-m", __spec__.name, *arguments)[0]
        models = [Path(scratch) / name for name in runs]
        for name, scores in zip(
            runs, roleq_cli.eval(models, text=held_out, context=512, windows=8, against=SMALL), strict=True
        ):
            figures[name]["kl_divergence"] = scores.kl_divergence
    *alone, shared = (figures[name]["kl_divergence"] for name in runs)
    record("workers", figures | {"over the worst seed": target(shared / max(alone), at_most=1.05)}, seeds=SEEDS)


if __name__ == "__main__":
    main()
