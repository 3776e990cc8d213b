"""`verify`: whether a packed file is sound, and true to its source."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from roleq_cli.checkpoint.contents import Description, Fit
from roleq_cli.checkpoint.integrity import data_faults
from roleq_cli.checkpoint.manifest import altered_files
from roleq_cli.checkpoint.packed_file import PackedFile
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.errors import BadFileError, RoleqError, about, os_errors
from roleq_cli.progress import Note, Progress, counter, silent
from roleq_cli.ternary.loss import Loss
from roleq_cli.ternary.workers import Workers
lazy from roleq_cli.checkpoint.comparing import compare
lazy from roleq_cli.ternary.kernels.compiling import announcing_compilation

_ROUNDING_ALLOWANCE = 0.25  # joint planes beat the rule, but a subnormal scale can lose this much in rounding
_CONVERTED = "a converted model is near its source in what it does, not in its weights. Use `roleq eval --against`."


@dataclass(frozen=True)
class MatrixCheck:
    """A matrix, and with a source its loss beside that of the threshold rule."""

    matrix: Description
    loss: Loss | None = None
    rule_loss: Loss | None = None
    proved_units: int = 0


@dataclass(frozen=True)
class Verification:
    """`faults` has a line for each thing that is wrong."""

    path: str
    faults: tuple[str, ...]
    matrices: tuple[MatrixCheck, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.faults


def _mismatches(packed: PackedFile, source: Checkpoint) -> Iterator[str]:
    """How the names, types, shapes and copied tensors differ from the source's."""
    contents, ours = packed.contents, packed.file.path
    names = {*packed.kept, *contents.by_tensor, *contents.ties}
    for name in sorted(names ^ source.tensors.keys()):
        yield f"{ours}: {name!r} is {'not' if name in names else 'missing, and is'} in {source.label}."
    for name, theirs in source.tensors.items():
        if name in packed.kept:
            kept = packed.kept[name]
            if not (kept.shape == theirs.shape if contents.is_converted else kept.equals(theirs)):
                yield f"{ours}: {name!r} differs from its original in {source.label}."
        elif name in contents.by_tensor:
            if (contents.by_tensor[name][0].source_dtype, contents.source_shape(name)) != (theirs.dtype, theirs.shape):
                yield f"{ours}: {name!r} is {theirs.dtype} {list(theirs.shape)} in {source.label}, and not here."
        elif not source.tensors.get(contents.ties.get(name, name), theirs).equals(theirs):
            yield f"{ours}: {name!r} is tied, but not in {source.label}."


def _against(
    report: Verification, packed: PackedFile, source: Checkpoint, seed: int | None, workers: Workers, progress: Progress
) -> Verification:
    if source.is_packed:
        raise RoleqError(f"{source.label}: is packed; --against takes the original checkpoint.")
    if faults := list(_mismatches(packed, source)):
        return replace(report, faults=tuple(faults))
    if packed.contents.is_converted:
        progress(Note(f"{report.path}: only names and shapes are compared with the source: {_CONVERTED}"))
        return report
    sampler, checks = None if seed is None else np.random.default_rng(seed), []
    advance = counter(progress, "comparing", len(packed.contents.matrices))
    with announcing_compilation(progress):
        for matrix in packed.contents.matrices:
            tensor = source.tensors[matrix.name]
            with about(f"{tensor.path}: {matrix.title!r}"):
                found = compare(packed, matrix, tensor.weights(matrix.member or 0), sampler, workers)
            if found.unproved is not None:
                unit = f"{matrix.layout.axis} {found.unproved}"
                faults.append(f"{report.path}: {matrix.title!r} is not the exact fit of {source.label} in {unit}.")
            elif matrix.fit is Fit.JOINT and found.loss.error > found.rule_loss.error + _ROUNDING_ALLOWANCE:
                faults.append(f"{report.path}: {matrix.title!r} is no fit of {source.label}: the 0.7 rule does better.")
            checks.append(MatrixCheck(matrix, found.loss, found.rule_loss, found.proved_units))
            advance(1)
    return Verification(report.path, tuple(faults), tuple(checks))


def verify(
    packed: Source,
    *,
    against: Source | None = None,
    max_error: float | None = None,
    all_units: bool = False,
    seed: int = 42,
    threads: int | None = None,
    progress: Progress = silent,
) -> Verification:
    """Check structure, checksums, byte values and padding; `against` a source, also errors and optimality.

    A faulty file gives a report that is not `ok`. Only a check that cannot be made raises.
    """
    if max_error is not None and against is None:
        raise RoleqError("--max-error needs --against, since an error is measured against the source.")
    if max_error is not None and not max_error >= 0:
        raise RoleqError(f"--max-error must be at least 0, not {max_error}.")
    label = os.fspath(packed)
    try:
        source = open_source(packed)
        file = source.packed
    except BadFileError as fault:
        return Verification(label, (str(fault),))
    if max_error is not None and file.contents.is_converted:
        raise RoleqError(f"{label}: --max-error does not apply: {_CONVERTED}")
    with os_errors(label), Workers(threads) as workers:
        for name in altered_files(source.path) if source.is_folder else ():
            progress(Note(f"{label}: {name!r} is missing, or is not as roleq wrote it."))
        report = Verification(label, tuple(data_faults(file, workers)), tuple(map(MatrixCheck, file.contents.matrices)))
        if against is None or not report.ok:
            return report
        report = _against(report, file, open_source(against), None if all_units else seed, workers, progress)
    errors = [(check.loss.error, check.matrix.title) for check in report.matrices if check.loss]
    if max_error is not None and errors and (worst := max(errors))[0] > max_error:
        fault_line = f"{label}: {worst[1]!r} has the error {worst[0]:.6g}, above the limit of {max_error:g}."
        return replace(report, faults=(*report.faults, fault_line))
    return report
