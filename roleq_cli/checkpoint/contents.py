"""The descriptions in a packed file's metadata, and the tensors that they imply. See docs/format.md."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

from roleq_cli.checkpoint.headers import is_counts
from roleq_cli.checkpoint.json_text import compact_json, is_text, is_text_map, parse_object
from roleq_cli.checkpoint.tensors import DTYPE_OF, FLOAT_NAMES, TensorSpec, dense_type
from roleq_cli.choices import Choice
from roleq_cli.errors import BadFileError
from roleq_cli.ternary.bits import MAX_PLANES, Layout, bitmap_bytes, payload_bytes
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.hadamard import LARGEST_BLOCK
from roleq_cli.ternary.roles import Axis, Role


class Fit(Choice):
    """How a matrix's codes were chosen."""

    EXACT = "exact"
    JOINT = "joint"
    CALIBRATED = "calibrated"
    EXPORTED = "exported"  # a GGUF file does not say


@dataclass(frozen=True)
class PlaneSpecs:
    """The tensors of one plane."""

    payload: TensorSpec
    scales: TensorSpec
    bitmap: TensorSpec | None


@dataclass(frozen=True)
class Description:
    """A ternary matrix that stands for the source tensor `name`, or for member `member` of that stack."""

    name: str
    role: Role
    source_dtype: str
    fit: Fit
    layout: Layout
    member: int | None = None

    @property
    def title(self) -> str:
        return self.name if self.member is None else f"{self.name}[{self.member}]"

    @property
    def in_block(self) -> bool:
        """Blocks are numbered; embeddings and heads are not."""
        return re.search(r"(^|\.)\d+\.", self.name) is not None

    def specs(self, separator: str) -> tuple[list[PlaneSpecs], TensorSpec | None]:
        """The tensors of each plane, and that of the cross scales."""
        layout, scale_dtype = self.layout, DTYPE_OF[self.layout.scale_type]
        stem = f"{self.name}{separator}{self.member}" if self.member else self.name
        units, length = layout.axis.units_and_length(layout.shape)
        planes = []
        for plane, covered in enumerate(layout.plane_units):
            part = f"{stem}{separator}plane{plane + 1}_" if plane else stem + separator
            planes.append(
                PlaneSpecs(
                    TensorSpec(f"{part}trits" if plane else stem, "U8", (payload_bytes(covered * length),)),
                    TensorSpec(f"{part}scales", scale_dtype, (covered,)),
                    TensorSpec(f"{part}units", "U8", (bitmap_bytes(units),)) if covered < units else None,
                )
            )
        return planes, TensorSpec(f"{stem}{separator}cross", scale_dtype, (length,)) if layout.cross_scales else None


@dataclass(frozen=True)
class StoredRotation:
    """The rotation R of a converted model's residual stream, kept so that tied embeddings stay tied."""

    readers: dict[str, str]  # each tensor that reads the stream, with the norm gain before it
    writers: tuple[str, ...]  # each tensor that adds to it
    gain_offset: int  # a norm multiplies by its stored gain plus this


@dataclass(frozen=True)
class Contents:
    """All that a packed file says of itself."""

    separator: str
    matrices: tuple[Description, ...]
    ties: dict[str, str] = field(default_factory=dict)  # a name that is not stored, and the one that is
    source_metadata: dict[str, str] | None = None
    rotation: StoredRotation | None = None

    @property
    def rotation_name(self) -> str:
        return f"{self.separator}rotation"

    @cached_property
    def is_converted(self) -> bool:
        return any(matrix.fit is Fit.CALIBRATED for matrix in self.matrices)

    @cached_property
    def specs(self) -> list[TensorSpec]:
        """The tensors of all the ternary matrices."""
        found: list[TensorSpec | None] = []
        for matrix in self.matrices:
            planes, cross = matrix.specs(self.separator)
            found += [part for plane in planes for part in (plane.payload, plane.scales, plane.bitmap)] + [cross]
        return [spec for spec in found if spec]

    @cached_property
    def by_tensor(self) -> dict[str, list[Description]]:
        """The matrices that each source tensor became."""
        return {name: list(members) for name, members in groupby(self.matrices, lambda matrix: matrix.name)}

    def source_shape(self, name: str) -> tuple[int, ...]:
        members = self.by_tensor[name]
        return members[0].layout.shape if members[0].member is None else (len(members), *members[0].layout.shape)


def separator_for(names: Iterable[str]) -> str:
    """The shortest run of colons that is in no name, so that our names collide with none."""
    return ":" * (1 + max((len(run) for name in names for run in re.findall(":+", name)), default=0))


def _matrix_json(matrix: Description) -> dict[str, object]:
    layout = matrix.layout
    entry: dict[str, object] = {
        "name": matrix.name,
        "shape": layout.shape,
        "role": matrix.role,
        "axis": layout.axis,
        "dtype": matrix.source_dtype,
        "scale_dtype": DTYPE_OF[layout.scale_type],
        "fit": matrix.fit,
        "planes": layout.plane_units,
    }
    optional = {"transposed": layout.transposed, "cross": layout.cross_scales, "hadamard": layout.hadamard}
    entry |= {key: value for key, value in optional.items() if value}
    return entry if matrix.member is None else entry | {"member": matrix.member}


def contents_json(contents: Contents) -> str:
    return compact_json(
        {
            "separator": contents.separator,
            "matrices": [_matrix_json(matrix) for matrix in contents.matrices],
            "ties": contents.ties,
            "source_metadata": contents.source_metadata,
            "rotation": contents.rotation and vars(contents.rotation),
        }
    )


def _field(entry: Any, key: str, is_valid: Callable[[Any], object], default: object = None) -> Any:
    if not isinstance(entry, dict) or not is_valid(value := entry.get(key, default)):
        owner = f" of {entry['name']!r}" if isinstance(entry, dict) and "name" in entry else ""
        raise BadFileError(f"its description{owner} has no valid {key!r}.")
    return value


def _one_of(*options: object) -> Callable[[Any], bool]:
    return lambda value: value in options


def _parse_matrix(entry: Any) -> Description:
    name = _field(entry, "name", is_text)
    shape = tuple(_field(entry, "shape", lambda shape: is_counts(shape) and len(shape) == 2 and all(shape)))
    axis = Axis(_field(entry, "axis", _one_of(*Axis)))
    units = axis.units_and_length(shape)[0]
    transposed = bool(_field(entry, "transposed", _one_of(True, False), False))
    inputs = shape[0 if transposed else 1]

    def are_planes(planes: Any) -> bool:
        return (
            is_counts(planes) and 0 < len(planes) <= MAX_PLANES and 0 < min(planes) <= max(planes) == planes[0] == units
        )

    def is_block(block: Any) -> bool:
        return is_counts([block]) and (not block or (LARGEST_BLOCK % block == 0 and inputs % block == 0))

    layout = Layout(
        shape,
        axis,
        dense_type(_field(entry, "scale_dtype", _one_of(*(DTYPE_OF[kind] for kind in FloatType)))),
        tuple(_field(entry, "planes", are_planes)),
        bool(_field(entry, "cross", _one_of(True, False), False)),
        _field(entry, "hadamard", is_block, 0),
        transposed,
    )
    return Description(
        name,
        Role(_field(entry, "role", _one_of(Role.READER, Role.WRITER))),
        _field(entry, "dtype", _one_of(*FLOAT_NAMES)),
        Fit(_field(entry, "fit", _one_of(Fit.JOINT, Fit.CALIBRATED, *[Fit.EXACT] * layout.is_simple))),
        layout,
        _field(entry, "member", lambda member: member is None or is_counts([member])),
    )


def parse_contents(text: str) -> Contents:
    entry = parse_object(text, "its description")
    rotation = entry.get("rotation") and StoredRotation(
        _field(entry["rotation"], "readers", is_text_map),
        tuple(_field(entry["rotation"], "writers", lambda names: type(names) is list and all(map(is_text, names)))),
        _field(entry["rotation"], "gain_offset", _one_of(0, 1)),
    )
    contents = Contents(
        _field(entry, "separator", lambda colons: is_text(colons) and set(colons) == {":"}),
        tuple(map(_parse_matrix, _field(entry, "matrices", lambda matrices: type(matrices) is list))),
        _field(entry, "ties", is_text_map),
        _field(entry, "source_metadata", lambda metadata: metadata is None or is_text_map(metadata)),
        rotation or None,
    )
    for name, members in contents.by_tensor.items():
        numbers = [matrix.member for matrix in members]
        alike = len({(matrix.layout.shape, matrix.source_dtype) for matrix in members}) == 1
        if not alike or numbers not in ([None], list(range(len(members)))):
            raise BadFileError(f"its description of the stack {name!r} has members that do not fit together.")
    return contents
