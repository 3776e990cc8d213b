"""`convert`: all that comes before and after the stages."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_64

from roleq_cli import __version__
from roleq_cli.checkpoint.accounting import Account, is_gguf, planned_account
from roleq_cli.checkpoint.destinations import check_output, note_if_taken, output_path
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.checkpoint.staging import Staging, staged, state_folder
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.card import write_card
from roleq_cli.conversion.costs import Costs, estimate
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.original import examine
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.pipeline import Student, run_stages
from roleq_cli.conversion.preflight import announce, lacking_memory, missing_bytes
from roleq_cli.conversion.products import Arithmetic, fastest_arithmetic
from roleq_cli.conversion.recipes import RECIPES, Effort, Recipe, RecipeName, Stage, Target
from roleq_cli.conversion.saving import save_model
from roleq_cli.conversion.team import join_team, worker_threads
from roleq_cli.conversion.user_text import read_calibration
from roleq_cli.conversion.work import Work
from roleq_cli.errors import RoleqError, os_errors
from roleq_cli.gguf_export.blueprint import Blueprint, blueprint_of
from roleq_cli.gguf_export.exporting import write_gguf
from roleq_cli.gguf_export.ternary_types import TernaryType
from roleq_cli.progress import Note, Progress, silent
from roleq_cli.runtime.devices import torch_job
from roleq_cli.runtime.skeleton import load_tokenizer
from roleq_cli.ternary.kernels.compiling import announcing_compilation
from roleq_cli.ternary.roles import AxisRule

_GGUF_TYPE = TernaryType.TQ2_0  # of an output that is named NAME.gguf


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. After a dry run there are only the costs."""

    source: str
    source_bytes: int
    output: Path
    costs: Costs
    account: Account | None = None
    held_out_kl: float | None = None


def plan_conversion(
    source: Checkpoint, recipe: Recipe, budget: Budget, arithmetic: Arithmetic, progress: Progress
) -> tuple[OutputPlan, Network]:
    original, network = examine(source, arithmetic, progress)
    recipe = replace(recipe, window=min(recipe.window, network.config.max_position_embeddings))
    if (reason := original.anatomy.architecture.fixed_stream) and recipe.runs(Stage.ROTATION):
        progress(Note(f"{source.model_type} goes without the rotation r1, because {reason}; r2 and r4 are applied."))
    return budget.fitted(OutputPlan(original, recipe)), network


def _identity(plan: OutputPlan, choices: tuple, text: Tensor | None) -> str:
    """A digest of all that the result depends on, the source's bytes included."""
    recipe, source = plan.recipe, plan.original.source
    settings = (__version__, replace(recipe, skipped=frozenset()), sorted(recipe.skipped), choices)
    digest = xxh3_64(repr(settings).encode() + (b"" if text is None else text.numpy().tobytes()))
    for path in filter(Path.is_file, source.inputs):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def _settings(recipe: Recipe, axis: AxisRule, skip: Iterable[Stage | str], target: Target) -> Recipe:
    if target is Target.GGUF and axis is AxisRule.COLUMN:
        raise RoleqError("--axis column cannot go with --target gguf, since llama.cpp has no column scales.")
    skipped = frozenset(map(Stage.parse, [skip] if isinstance(skip, str) else skip))
    return replace(recipe, axis=axis, target=target, skipped=recipe.skipped | skipped)


def _as_exported(blueprint: Blueprint, costs: Costs) -> Costs:
    weights = sum(site.shape[0] * site.shape[1] for site in blueprint.anatomy.sites)
    return replace(
        costs, file_bytes=blueprint.file_bytes(_GGUF_TYPE), block_bits=8 * blueprint.block_bytes(_GGUF_TYPE) / weights
    )


def _deliver(job: Job, student: Student, stage: Staging, output: Path, title: str, text_file: Path | None) -> Account:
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


def convert(
    model: Source,
    output: Source | None = None,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    effort: Effort | str = Effort.STANDARD,
    calibration: Source | None = None,
    recipe: Recipe | RecipeName | str = RecipeName.BEST,
    axis: AxisRule | str = AxisRule.ROLE,
    skip: Iterable[Stage | str] = (),
    target: Target | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 42,
    progress: Progress = silent,
) -> Conversion | None:
    """Convert a language model to ternary planes, within `bits` per block weight or `size` bytes in all.

    Without `calibration`, the model writes its own text. An `output` named NAME.gguf is exported too. After a
    failure or a kill, the same call resumes. Under torchrun, all workers but the first give None.
    """
    budget, title, is_file = Budget.parse(bits, size), "custom", output is not None and is_gguf(output)
    if not isinstance(recipe, Recipe):
        title = f"{RecipeName.parse(recipe)}, {Effort.parse(effort)}"
        recipe = RECIPES[RecipeName.parse(recipe), Effort.parse(effort)]
    target = Target.parse_or_none(target) or (Target.GGUF if is_file else Target.ROLEQ)
    if is_file and target is not Target.GGUF:
        raise RoleqError(f"{output}: a GGUF file needs --target gguf.")
    if target is Target.GGUF and size is not None:
        raise RoleqError("--size cannot go with --target gguf, which has one plane and so one size.")
    if target is Target.GGUF and bits is not None:
        progress(Note("--target gguf has one plane, whatever more --bits would allow."))
    recipe, source = _settings(recipe, AxisRule.parse(axis), skip, target), open_source(model, download=False)
    text_file, output = None if calibration is None else Path(calibration), output_path(source, output, "roleq")
    inputs = [*source.inputs, *([text_file] if text_file else ())]

    with join_team(device) as team, torch_job(worker_threads(team, threads)), os_errors(output), ExitStack() as stack:
        progress, arithmetic = progress if team.leads else silent, fastest_arithmetic(team.device)
        stack.enter_context(announcing_compilation(progress))
        plan, network = plan_conversion(source, recipe.for_workers(team.size), budget, arithmetic, progress)
        # This refuses now what `export` would refuse after hours of work.
        blueprint = blueprint_of(source, plan.original.anatomy) if plan.for_gguf else None
        tokenizer, text = load_tokenizer(source), None
        if text_file:
            text = read_calibration(text_file, tokenizer, network.config.vocab_size, plan.recipe, seed, progress)
        if dry_run:
            note_if_taken(output, force, progress)
        else:
            check_output(output, inputs, folder=not is_file, force=force)
        costs = estimate(plan, budget, network, text is None, team.size)
        if lacking_memory(costs, team.device):
            network.arithmetic = arithmetic = replace(arithmetic, frugal=True)
            costs = estimate(plan, budget, network, text is None, team.size)
        if blueprint and is_file:
            costs = _as_exported(blueprint, costs)
        announce(source, costs, output, team.device, progress)
        if dry_run:
            return Conversion(source.label, source.size, output, costs) if team.leads else None

        stage = stack.enter_context(staged(output, inputs, folder=not is_file, force=force)) if team.leads else None
        if missing_bytes(source):
            plan, network = plan_conversion(open_source(model), plan.recipe, budget, arithmetic, progress)
        plan.original.check_values()
        work = Work(state_folder(output), _identity(plan, (budget, seed, team.size), text), team, progress)
        progress(Note(f"work is saved in {output}.work; if this stops, the same command resumes it."))
        job = Job(plan, network, work, team, seed, progress)
        student = run_stages(job, budget, text, tokenizer)
        if stage is None:
            return None
        account = _deliver(job, student, stage, output, title, text_file)
    return Conversion(source.label, source.size, output, costs, account, student.held_out_divergence)
