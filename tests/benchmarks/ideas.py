"""What each idea of the default recipe is worth on SmolLM2-135M, before distillation and on validation text."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import roleq_cli
from roleq_cli.conversion.recipes import RECIPES, Effort, Ranking, RecipeName
from tests.benchmarks.conversion import SMALL
from tests.benchmarks.harness import RESULTS, record

BASE = replace(RECIPES[RecipeName.BEST, Effort.QUICK], text_windows=32, held_out_windows=8, fresh_lessons=False)
WITHOUT = {
    "nothing": {},
    "ranking": {"ranking": Ranking.FISHER},
    "two-sided": {"two_sided": False},
    "drift": {"drift_correction": False},
    "ridge": {"ridge": 0.0},
    "openings": {"openings": 0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("without", nargs="+", choices=WITHOUT)
    parser.add_argument("--data", type=Path, required=True, help="a folder with c4-sample.txt and wikitext2-valid.txt")
    options, saved = parser.parse_args(), RESULTS / "ideas.json"
    figures = json.loads(saved.read_text())["figures"] if saved.exists() else {}
    for name in options.without:
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"recipe": replace(BASE, **WITHOUT[name]), "calibration": options.data / "c4-sample.txt"}
            made = roleq_cli.convert(SMALL, Path(scratch) / "m", bits=2.2, skip="distillation", **settings)
            (scores,) = roleq_cli.eval(made.output, text=options.data / "wikitext2-valid.txt", windows=4)
        figures[name] = {"perplexity": scores.perplexity, "held_out_kl": made.held_out_kl}
        record("ideas", figures, seeds=[42])


if __name__ == "__main__":
    main()
