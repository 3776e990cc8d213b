"""A finished conversion's output: a model folder with its card, or a GGUF file."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from roleq_cli.checkpoint.accounting import is_gguf
from roleq_cli.checkpoint.accounts import Account, planned_account
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.checkpoint.staging import Staging
from roleq_cli.conversion.card import write_card
from roleq_cli.conversion.costs import Costs
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.pipeline import Student
from roleq_cli.conversion.saving import save_model
from roleq_cli.gguf_export.blueprint import Blueprint
from roleq_cli.gguf_export.exporting import write_gguf
from roleq_cli.gguf_export.ternary_types import TernaryType
from roleq_cli.progress import Note

_GGUF_TYPE = TernaryType.TQ2_0  # of an output that is named NAME.gguf


def as_exported(blueprint: Blueprint, costs: Costs) -> Costs:
    weights = blueprint.anatomy.block_weights
    return replace(
        costs, file_bytes=blueprint.file_bytes(_GGUF_TYPE), block_bits=8 * blueprint.block_bytes(_GGUF_TYPE) / weights
    )


def deliver(job: Job, student: Student, stage: Staging, output: Path, title: str, text_file: Path | None) -> Account:
    """Write the model's folder, or for a GGUF file write that folder among the work and export it."""
    if not is_gguf(output):
        account = planned_account(output, save_model(job, student.ends, stage.path))
        write_card(stage.path, job, title, text_file, account, student.held_out_divergence)
        return account
    folder = stage.state / "model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_model(job, student.ends, folder)
    export = write_gguf(open_source(folder), stage.path, output, _GGUF_TYPE, torch.get_num_threads(), job.progress)
    job.progress(
        Note(f"{output}: its blocks are {export.type.name}, and padding takes {export.padding_bytes:,} bytes.")
    )
    return export.account
