"""The stages of a conversion, in order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roleq_cli.conversion.blocks import quantize_blocks
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.distillation import distill
from roleq_cli.conversion.divergence import Lessons, mean_divergence
from roleq_cli.conversion.embeddings import pack_ends
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Dense
from roleq_cli.conversion.openings import opening_batches
from roleq_cli.conversion.own_text import write_calibration
from roleq_cli.conversion.planes import choose_planes
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.rotation import rotate
from roleq_cli.conversion.saving import round_as_stored
from roleq_cli.conversion.sensitivity import measure_sensitivity
from roleq_cli.ternary.matrix import TernaryMatrix


@dataclass(frozen=True)
class Student:
    """The packed embedding and head. The blocks are in the job's network."""

    ends: dict[str, TernaryMatrix]
    held_out_divergence: float


@torch.no_grad()
def run_stages(job: Job, budget: Budget, text: Tensor | None, tokenizer: Any) -> Student:
    """Turn the job's network into ternary planes within the budget."""
    recipe = job.recipe
    teacher = rotate(job)
    if text is None:
        text = write_calibration(job, teacher, tokenizer)
    calibrating, training = recipe.split(len(text))
    if recipe.feeds_back_on_both_sides:
        measure_sensitivity(job, teacher, text[:training])
    depths = choose_planes(job, teacher, text[:training], budget)
    ends = pack_ends(job, teacher)
    openings = opening_batches(job, text[:calibrating], teacher.ends()[0], tokenizer)
    states = quantize_blocks(job, teacher, text, calibrating, openings, depths)
    lessons = Lessons(text, states, Dense(teacher.ends()[1].to(job.network.arithmetic.dtype), job.network.arithmetic))
    if recipe.runs(Stage.DISTILLATION):
        first = calibrating if recipe.fresh_lessons else 0
        distill(job, lessons[first:training], lessons[training:])
    round_as_stored(job)
    return Student(ends, mean_divergence(job, lessons[training:]))
