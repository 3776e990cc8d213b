"""`convert`: all that comes before and after the stages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from xxhash import xxh3_64

from roleq_cli import __version__
from roleq_cli.checkpoint.accounting import Account, planned_account
from roleq_cli.checkpoint.destinations import check_output, check_room, note_if_taken, output_path
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.checkpoint.staging import staged, work_bytes
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.card import write_card
from roleq_cli.conversion.costs import Costs, check_memory, estimate
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.original import examine
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.pipeline import run_stages
from roleq_cli.conversion.products import Arithmetic, fastest_arithmetic
from roleq_cli.conversion.recipes import RECIPES, Effort, Recipe, RecipeName, Stage
from roleq_cli.conversion.saving import save_model
from roleq_cli.conversion.user_text import read_calibration
from roleq_cli.conversion.work import Work
from roleq_cli.errors import os_errors
from roleq_cli.progress import Note, Progress, silent
from roleq_cli.runtime.devices import choose_device, torch_job
from roleq_cli.runtime.skeleton import load_tokenizer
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


def _identity(plan: OutputPlan, budget: Budget, seed: int, text: Tensor | None) -> str:
    """A digest of all that the result depends on, the source's bytes included."""
    recipe, source = plan.recipe, plan.original.source
    settings = (__version__, replace(recipe, skipped=frozenset()), sorted(recipe.skipped), budget, seed)
    digest = xxh3_64(repr(settings).encode() + (b"" if text is None else text.numpy().tobytes()))
    for path in filter(Path.is_file, source.inputs):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{max(round(seconds / 60), 1)} min"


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
    dry_run: bool = False,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 42,
    progress: Progress = silent,
) -> Conversion:
    """Convert a language model to ternary planes, within `bits` per block weight or `size` bytes in all.

    Without `calibration`, the model writes its own text. After a failure or a kill, the same call resumes.
    """
    budget, title = Budget.parse(bits, size), "custom"
    if not isinstance(recipe, Recipe):
        title = f"{RecipeName.parse(recipe)}, {Effort.parse(effort)}"
        recipe = RECIPES[RecipeName.parse(recipe), Effort.parse(effort)]
    skipped = frozenset(map(Stage.parse, [skip] if isinstance(skip, str) else skip))
    recipe = replace(recipe, axis=AxisRule.parse(axis), skipped=recipe.skipped | skipped)
    arithmetic, source = fastest_arithmetic(choose_device(device)), open_source(model, download=False)
    text_file = None if calibration is None else Path(calibration)
    target = output_path(source, output, "roleq")
    with torch_job(threads), os_errors(target), announcing_compilation(progress):
        plan, network = plan_conversion(source, recipe, budget, arithmetic, progress)
        tokenizer, text = load_tokenizer(source), None
        if text_file:
            text = read_calibration(text_file, tokenizer, network.config.vocab_size, plan.recipe, seed, progress)
        inputs = [*source.inputs, *([text_file] if text_file else ())]
        if dry_run:
            note_if_taken(target, force, progress)
        else:
            check_output(target, inputs, folder=True, force=force)
        experts = getattr(network.config, "num_experts_per_tok", 1)
        costs = estimate(plan, budget, arithmetic, text is None, experts)
        needs = f"{costs.memory_bytes / 1e9:.1f} GB of memory, {max(costs.disk_bytes / 1e9, 0.1):.1f} GB of disk"
        progress(Note(f"this needs about {needs} and {_duration(costs.seconds)} on {arithmetic.device}."))
        missing = sum(file.size for file in source.files if not file.path.exists())
        check_memory(source.label, costs, arithmetic.device)
        check_room(target, costs.disk_bytes - work_bytes(target))
        check_room(source.path / "weights", missing)
        if dry_run:
            return Conversion(source.label, source.size, target, costs)

        with staged(target, inputs, folder=True, force=force) as stage:
            if missing:
                plan, network = plan_conversion(open_source(model), recipe, budget, arithmetic, progress)
            plan.original.check_values()
            work = Work(stage.state, _identity(plan, budget, seed, text), progress)
            progress(Note(f"work is saved in {target}.work; if this stops, the same command resumes it."))
            job = Job(plan, network, work, seed, progress)
            student = run_stages(job, budget, text, tokenizer)
            account = planned_account(target, save_model(job, student.ends, stage.path))
            write_card(stage.path, job, title, text_file, account, student.held_out_divergence)
    return Conversion(source.label, source.size, target, costs, account, student.held_out_divergence)
