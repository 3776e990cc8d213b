"""From a checkpoint's headers and the declared roles to everything that `quantize` will write."""

from dataclasses import dataclass

from roleq_cli.checkpoint.contents import Contents, Description, Fit, separator_for
from roleq_cli.checkpoint.packed_file import PackedHeader
from roleq_cli.checkpoint.role_rules import Declarations, Rule, kind_of, starter_roles
from roleq_cli.checkpoint.screening import refuse_quantized
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.tensors import FLOAT_NAMES, Tensor, dense_type
from roleq_cli.checkpoint.ties import stored_twice
from roleq_cli.errors import MissingRolesError, RoleqError
from roleq_cli.progress import Note, Progress
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.roles import AxisRule, Role

_LARGE_BYTES = 1_000_000
_LARGE_SHARE = 0.05
_MOST_NAMED = 8


@dataclass(frozen=True)
class Settings:
    """How matrices are fitted."""

    declarations: Declarations
    axis: AxisRule
    planes: int
    scale_type: FloatType | None


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    kept: tuple[Tensor, ...]
    header: PackedHeader


@dataclass(frozen=True)
class _Assignment:
    role: Role | None
    transposed: bool
    stack: bool
    is_matrix: bool
    rules: tuple[Rule, ...]


def _assign(source: Checkpoint, tensor: Tensor, names: list[str], declarations: Declarations) -> _Assignment:
    """What rules and the table say of a tensor, which may have several tied names."""
    rules = tuple(rule for rule in declarations.rules if any(map(rule.matches, names)))
    architecture = source.architecture
    listed_role, listed_stack = (architecture and architecture.role_of(tensor.name)) or (None, False)
    listed_transposed = bool(architecture and architecture.transposed) and listed_role in (Role.READER, Role.WRITER)
    transposed = next((rule.transposed for rule in rules if rule.transposed is not None), listed_transposed)
    stack = next((rule.stack for rule in rules if rule.stack is not None), listed_stack) and len(tensor.shape) == 3
    is_matrix = tensor.dtype in FLOAT_NAMES and tensor.elements > 0 and (stack or len(tensor.shape) == 2)
    return _Assignment(rules[0].role if rules else listed_role, transposed, stack, is_matrix, rules)


def rules_in_use(source: Checkpoint, declarations: Declarations) -> set[Rule]:
    """The rules that match a matrix, or that keep any tensor."""
    used = set()
    for tensor in source.tensors.values() if declarations.rules else ():
        found = _assign(source, tensor, [tensor.name], declarations)
        used |= {rule for rule in found.rules if found.is_matrix or rule.role is Role.KEEP}
    return used


def _describe(tensor: Tensor, role: Role, found: _Assignment, settings: Settings) -> list[Description]:
    shape, axis = (tensor.shape[-2], tensor.shape[-1]), settings.axis.axis_for(role).flipped(found.transposed)
    layout = Layout(
        shape,
        axis,
        settings.scale_type or dense_type(tensor.dtype),
        (axis.units_and_length(shape)[0],) * settings.planes,
        transposed=found.transposed,
    )
    fit = Fit.EXACT if settings.planes == 1 else Fit.JOINT
    members = range(tensor.shape[0]) if found.stack else [None]
    return [Description(tensor.name, role, tensor.dtype, fit, layout, member) for member in members]


def _refuse_missing_roles(source: Checkpoint, missing: list[Tensor]) -> None:
    others = f" ({len(missing):,} matrices have none)" if len(missing) > 1 else ""
    unknown = source.model_type and not source.architecture
    why = f" The built-in table has no {source.model_type!r}." if unknown else ""
    raise MissingRolesError(
        f"{source.label}: {missing[0].name!r} has no role{others}.{why} "
        "Give --role, or edit the starter roles file and give --roles.",
        starter_roles(missing),
    )


def _name_large(source: Checkpoint, copied: list[Tensor], progress: Progress) -> None:
    least = min(_LARGE_BYTES, _LARGE_SHARE * source.size)
    kinds = list({kind_of(tensor.name): tensor for tensor in copied if tensor.size > least}.items())
    for kind, tensor in kinds[:_MOST_NAMED]:
        stack = len(tensor.shape) == 3 and tensor.dtype in FLOAT_NAMES
        hint = " If it is a stack of experts, say so in a roles file." if stack else ""
        progress(Note(f"{kind!r} ({tensor.dtype} {list(tensor.shape)}) is not a matrix, and is copied.{hint}"))
    if len(kinds) > _MOST_NAMED:
        progress(Note(f"{len(kinds) - _MOST_NAMED} more kinds of large tensor are copied; `roleq account` lists them."))


def plan_quantization(source: Checkpoint, settings: Settings, progress: Progress) -> Plan:
    refuse_quantized(source)
    ties, fallback = stored_twice(source, progress), settings.declarations.fallback
    aliases: dict[str, list[str]] = {}
    for alias, name in ties.items():
        aliases.setdefault(name, []).append(alias)
    matrices, kept, copied, undeclared = [], [], [], []
    for name, tensor in source.tensors.items():
        if name in ties:
            continue
        found = _assign(source, tensor, [name, *aliases.get(name, ())], settings.declarations)
        role = found.role or fallback
        if found.is_matrix and found.role is None:
            undeclared.append(tensor)
        if found.is_matrix and role in (Role.READER, Role.WRITER):
            matrices += _describe(tensor, role, found, settings)
            continue
        kept.append(tensor)
        if not found.is_matrix and found.role is not Role.KEEP:
            copied.append(tensor)
    if undeclared and fallback is None:
        _refuse_missing_roles(source, undeclared)
    if fallback and not undeclared:
        progress(Note(f"{source.label}: --role {fallback} had nothing to do, since no matrix was left without a role."))
    _name_large(source, copied, progress)
    if not matrices:
        progress(Note(f"{source.label}: no matrix is a reader or a writer, so all is copied."))
    contents = Contents(separator_for(source.tensors), tuple(matrices), ties, source.metadata)
    return Plan(source, tuple(kept), PackedHeader(contents, kept))


def refuse_unused_rules(declarations: Declarations, used: set[Rule]) -> None:
    for rule in declarations.rules:
        if rule not in used:
            raise RoleqError(
                f"{rule.origin}: the pattern {rule.glob!r} matches no matrix. "
                "It must match a whole name, and a 3-D tensor needs stack = true."
            )
