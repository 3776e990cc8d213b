"""`convert`: all that comes before and after the stages."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from xxhash import xxh3_64

from roleq_cli import __version__
from roleq_cli.checkpoint.accounting import is_gguf
from roleq_cli.checkpoint.accounts import Account
from roleq_cli.checkpoint.destinations import check_output, note_if_taken, output_path
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.checkpoint.staging import staged, state_folder
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.costs import Costs, estimate
from roleq_cli.conversion.delivery import as_exported, deliver
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.original import examine
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.pipeline import run_stages
from roleq_cli.conversion.preflight import announce, lacking_memory
from roleq_cli.conversion.products import Arithmetic, fastest_arithmetic
from roleq_cli.conversion.recipes import Effort, Recipe, RecipeName, Stage, Target
from roleq_cli.conversion.settings import chosen_recipe
from roleq_cli.conversion.team import join_team, worker_threads
from roleq_cli.conversion.user_text import read_calibration
from roleq_cli.conversion.work import Work
from roleq_cli.errors import RoleqError, os_errors
from roleq_cli.gguf_export.blueprint import blueprint_of
from roleq_cli.progress import Note, Progress, silent
from roleq_cli.runtime.devices import torch_job
from roleq_cli.runtime.stock_parts import load_tokenizer
from roleq_cli.ternary.kernels.compiling import announcing_compilation
from roleq_cli.ternary.roles import AxisRule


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


def convert(
    model: Source,
    output: Source | None = None,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    effort: Effort | str = Effort.STANDARD,
    calibration: Source | None = None,
    recipe: Recipe | RecipeName | str = RecipeName.BEST,
    axis: AxisRule | str | None = None,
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
    budget, is_file = Budget.parse(bits, size), output is not None and is_gguf(output)
    recipe, title = chosen_recipe(recipe, effort, axis, skip, target or (Target.GGUF if is_file else None))
    target = recipe.target
    if is_file and target is not Target.GGUF:
        raise RoleqError(f"{output}: a GGUF file needs --target gguf.")
    if target is Target.GGUF and size is not None:
        raise RoleqError("--size cannot go with --target gguf, which has one plane and so one size.")
    if target is Target.GGUF and bits is not None:
        progress(Note("--target gguf has one plane, whatever more --bits would allow."))
    source = open_source(model, download=False)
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
        if lacking_memory(costs, team):
            network.arithmetic = arithmetic = replace(arithmetic, frugal=True)
            costs = estimate(plan, budget, network, text is None, team.size)
        if blueprint and is_file:
            costs = as_exported(blueprint, costs)
        announce(source, costs, output, team, progress)
        if dry_run:
            return Conversion(source.label, source.size, output, costs) if team.leads else None

        staging = staged(output, inputs, folder=not is_file, force=force, owns_state=True)
        stage = stack.enter_context(staging) if team.leads else None
        if source.missing_bytes:
            plan, network = plan_conversion(open_source(model), plan.recipe, budget, arithmetic, progress)
        plan.original.check_values()
        work = Work(state_folder(output), _identity(plan, (budget, seed, team.size), text), team, progress)
        progress(Note(f"work is saved in {output}.work; if this stops, the same command resumes it."))
        job = Job(plan, network, work, team, seed, progress)
        student = run_stages(job, budget, text, tokenizer)
        if stage is None:
            return None
        account = deliver(job, student, stage, output, title, text_file)
    return Conversion(source.label, source.size, output, costs, account, student.held_out_divergence)
