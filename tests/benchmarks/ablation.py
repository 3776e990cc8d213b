"""What each stage, axis and ranking is worth on SmolLM2-135M, with less text than `quick` uses."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import roleq_cli
from roleq_cli.conversion.recipes import RECIPES, Effort, Ranking, RecipeName, Stage
from tests.benchmarks.conversion import SMALL
from tests.benchmarks.harness import record

BASE = replace(
    RECIPES[RecipeName.PAPER, Effort.QUICK], text_windows=16, held_out_windows=2, ranking_windows=4, steps=16
)
BITS = 2.2


def with_stages(count, **options):
    return {"skip": list(Stage)[count:], "recipe": BASE} | options


VARIANTS = {
    "no stage": with_stages(0),
    **{f"+ {stage}": with_stages(count) for count, stage in enumerate(Stage, 1)},
    **{f"three stages, by {axis}": with_stages(3, axis=axis) for axis in ("row", "column")},
    **{
        f"four stages, {r} ranking": with_stages(4, recipe=replace(BASE, ranking=r))
        for r in (Ranking.HESSIAN, Ranking.RANDOM)
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with c4-sample.txt and wikitext2-test.txt")
    data, figures = parser.parse_args().data, {}
    for name, options in VARIANTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            made = roleq_cli.convert(
                SMALL, Path(scratch) / "m", bits=BITS, calibration=data / "c4-sample.txt", **options
            )
            (scores,) = roleq_cli.eval(made.output, text=data / "wikitext2-test.txt", windows=4)
        figures[name] = {
            "bits": scores.bits_per_weight,
            "perplexity": scores.perplexity,
            "held_out_kl": made.held_out_kl,
        }
        record("ablation", figures, seeds=[42])


if __name__ == "__main__":
    main()
