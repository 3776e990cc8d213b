"""`quantize`: the data-free fit of a whole checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint.accounts import Account, planned_account
from roleq_cli.checkpoint.destinations import check_output, check_room, check_room_for_job, note_if_taken, output_path
from roleq_cli.checkpoint.model_folder import WEIGHTS, copy_companions, marked_as_packed
from roleq_cli.checkpoint.packed_file import PackedWriter
from roleq_cli.checkpoint.planning import Plan, Settings, plan_quantization, refuse_unused_rules, rules_in_use
from roleq_cli.checkpoint.role_rules import RoleOption, declare
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.checkpoint.staging import staged
from roleq_cli.errors import RoleqError, about, os_errors
from roleq_cli.progress import Note, Progress, counter, silent
from roleq_cli.ternary.fitting import check_planes
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.loss import Loss
from roleq_cli.ternary.roles import AxisRule
from roleq_cli.ternary.workers import Workers
lazy from roleq_cli.ternary.kernels.compiling import announcing_compilation
lazy from roleq_cli.ternary.streaming_fit import fit_pieces


@dataclass(frozen=True)
class Quantization:
    """What `quantize` wrote. `losses` follows `account.matrices`, and is None after a dry run."""

    source: str
    source_bytes: int
    output: Path
    account: Account
    losses: tuple[Loss, ...] | None

    @property
    def error(self) -> float | None:
        """‖W − Ŵ‖² / ‖W‖² over all quantized weights."""
        return None if self.losses is None else sum(self.losses, Loss()).error


def _copy_kept(plan: Plan, writer: PackedWriter) -> None:
    for tensor in plan.kept:
        for chunk in tensor.chunks():
            writer.append(tensor.name, chunk)


def _write(plan: Plan, path: Path, threads: int | None, progress: Progress) -> tuple[Loss, ...]:
    contents, losses = plan.header.contents, []
    advance = counter(progress, "quantizing", sum(m.layout.shape[0] * m.layout.shape[1] for m in contents.matrices))
    with PackedWriter(path, plan.header) as writer, Workers(threads) as workers:
        copying = workers.submit(_copy_kept, plan, writer)  # while numba is imported, which takes as long
        with announcing_compilation(progress):
            copying.result()
            for matrix in contents.matrices:
                tensor, (planes, _), loss = plan.source.tensors[matrix.name], matrix.specs(contents.separator), Loss()
                with about(f"{tensor.path}: {matrix.title!r}"):
                    for piece in fit_pieces(tensor.weights(matrix.member or 0), matrix.layout, workers):
                        for plane, payload, scales in zip(planes, piece.payloads, piece.scale_keys, strict=True):
                            writer.append(plane.payload.name, payload)
                            writer.append(plane.scales.name, scales)
                        loss += piece.loss
                        advance(piece.weights)
                losses.append(loss)
        writer.seal()
    return tuple(losses)


@dataclass(frozen=True)
class _Run:
    """What all the sources of one run share."""

    settings: Settings
    inputs: list[Path]
    dry_run: bool
    force: bool
    threads: int | None
    progress: Progress


def _quantize_one(source: Checkpoint, output: Path, run: _Run) -> Quantization:
    plan, losses = plan_quantization(source, run.settings, run.progress), None
    if run.dry_run:
        note_if_taken(output, run.force, run.progress)
    else:
        if source.missing_bytes:  # all else is checked before a download
            check_output(output, run.inputs, folder=True, force=run.force)
            check_room_for_job(source, output, plan.header.file_bytes)
            plan = plan_quantization(open_source(source.label), run.settings, silent)
        with staged(output, run.inputs, folder=source.is_folder, force=run.force) as stage:
            check_room(output, plan.header.file_bytes)
            losses = _write(plan, stage.path / WEIGHTS if source.is_folder else stage.path, run.threads, run.progress)
            if source.is_folder:
                copy_companions(plan.source.path, stage.path, marked_as_packed(plan.source.config))
    if source.architecture:
        run.progress(Note("a fit without data does not keep a language model usable; `roleq convert` does."))
    return Quantization(source.label, source.size, output, planned_account(output, plan.header), losses)


def _open(source: Source) -> Checkpoint | RoleqError:
    try:
        return open_source(source, download=False)
    except RoleqError as error:
        return error


def quantize_each(
    sources: Sequence[Source],
    output: Source | None = None,
    *,
    role: RoleOption = None,
    roles: Source | None = None,
    axis: AxisRule | str = AxisRule.ROLE,
    planes: int = 1,
    scale_dtype: FloatType | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress = silent,
) -> Iterator[Quantization | RoleqError]:
    """Each source's report or its error. With several, `output` is a folder.

    `role` is `"writer"`, `"GLOB=ROLE"`, a list of such, or a map from globs to roles. `roles` is a TOML file.
    """
    check_planes(planes)
    declarations = declare(role, Path(roles) if roles else None)
    settings = Settings(declarations, AxisRule.parse(axis), planes, FloatType.parse_or_none(scale_dtype))
    opened = [_open(source) for source in sources]
    readable = [source for source in opened if isinstance(source, Checkpoint)]
    if plain := [source for source in readable if not source.is_packed]:
        refuse_unused_rules(declarations, {rule for source in plain for rule in rules_in_use(source, declarations)})
    several = len(sources) > 1
    inputs = [path for source in (plain if several else readable) for path in source.inputs]
    inputs += [Path(name) for name, source in zip(sources, opened, strict=True) if isinstance(source, RoleqError)]
    inputs = [path for path in (*inputs, *([Path(roles)] if roles else ())) if path.exists()]
    run, taken = _Run(settings, inputs, dry_run, force, threads, progress), set()
    for source in opened:
        if isinstance(source, RoleqError):
            yield source
        elif several and source.is_packed:
            progress(Note(f"{source.label}: is already packed, and is passed over."))
        else:
            try:
                with os_errors(source.label):
                    target = output_path(source, output, "roleq", several)
                    if target.resolve() in taken:
                        raise RoleqError(f"{source.label}: its output {target} is that of an earlier source.")
                    taken.add(target.resolve())
                    report = _quantize_one(source, target, run)
            except RoleqError as error:
                yield error
            else:
                yield report


def quantize(source: Source, output: Source | None = None, **options: Any) -> Quantization:
    """Fit and pack every reader and writer of a file, a model folder or a model id, and copy the rest.

    The options are those of `quantize_each`.
    """
    (result,) = quantize_each([source], output, **options)
    if isinstance(result, RoleqError):
        raise result
    return result
