"""Conversions that are small enough for tests."""

from dataclasses import replace
from pathlib import Path

import torch

import roleq_cli
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.converting import plan_conversion
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import Ranking, Recipe
from roleq_cli.conversion.team import Team
from roleq_cli.conversion.work import Work
from roleq_cli.progress import silent

PAPER = Recipe(text_windows=16, held_out_windows=4, rotation_steps=4, ranking_windows=2, steps=3, step_windows=2)
BEST = replace(
    PAPER,
    drift_correction=True,
    two_sided=True,
    openings=16,
    ridge=4.0,
    ranking=Ranking.AFTER_FEEDBACK,
    fresh_lessons=True,
    full_rate_divergence=4.0,
)
EXACT = Arithmetic(torch.device("cpu"))
ALONE = Team(EXACT.device)


def convert(model, output="out", *, recipe=PAPER, **options):
    budget = {} if "size" in options else {"bits": 2.8}
    return roleq_cli.convert(model, output, recipe=recipe, **{"device": "cpu"} | budget | options)


def float32_job(folder, recipe=PAPER, bits=2.8, team=ALONE):
    budget = Budget.parse(bits, None)
    plan, network = plan_conversion(open_source(folder), recipe, budget, EXACT, silent)
    return Job(plan, network, Work(Path("state"), "test", team, silent), team, 42, silent), budget


def logits_of(network, tokens):
    with torch.no_grad():
        return network.logits(network.final_states(network.enter(tokens)))
