"""A packed model's matrices, by their places in its architecture."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from roleq_cli.checkpoint.anatomy import Anatomy, Site, architecture_of
from roleq_cli.checkpoint.contents import Description
from roleq_cli.checkpoint.dense_reader import float_values
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.tensors import FLOAT_NAMES
from roleq_cli.errors import RoleqError
from roleq_cli.runtime.storing import Entry, can_look_up


@dataclass(frozen=True)
class PackedModel:
    source: Checkpoint

    @cached_property
    def anatomy(self) -> Anatomy:
        packed = self.source.packed
        shapes = {name: tensor.shape for name, tensor in packed.kept.items()}
        shapes |= {name: packed.contents.source_shape(name) for name in packed.contents.by_tensor}
        return Anatomy(architecture_of(self.source), shapes)

    def description(self, place: Site | str) -> Description | None:
        """None for a matrix that was kept in floats."""
        name, member = (place.name, place.member) if isinstance(place, Site) else (place, None)
        members = self.source.packed.contents.by_tensor.get(name)
        return members[member or 0] if members else None

    def why_not_runnable(self) -> str | None:
        """Roles of the user's own can pack a model in ways that the kernels have no place for."""
        anatomy = self.anatomy
        places = {anatomy.embedding, anatomy.head, *(site.name for site in anatomy.sites)}
        for matrix in self.source.packed.contents.matrices:
            flipped = anatomy.architecture.transposed and matrix.in_block
            if (
                matrix.name not in places
                or (matrix.name == anatomy.embedding and not can_look_up(matrix.layout))
                or (matrix.layout.hadamard and matrix.layout.transposed != flipped)
            ):
                return f"{matrix.name!r} is packed in a way that cannot be run"
        if (
            len({self.description(site) is None for half in anatomy.halves if half.is_mixture for site in half.sites})
            > 1
        ):
            return "only some of its experts are packed"
        return None

    def entry(self, place: Site | str, bias: np.ndarray | None = None) -> Entry:
        """A block's matrix, or by its name the embedding or the head."""
        description = self.description(place)
        assert description is not None
        flipped = isinstance(place, Site) and self.anatomy.architecture.transposed
        return Entry(description.layout, partial(self.source.packed.matrix, description), flipped, bias)

    def gain(self, norm: str, length: int) -> np.ndarray:
        return self._floats(self.anatomy.require(f"{norm}.weight"), length)

    def vector(self, path: str, length: int) -> np.ndarray | None:
        """A kept parameter, if the model has it."""
        name = self.anatomy.name_of(path)
        return None if name is None else self._floats(name, length)

    def _floats(self, name: str, length: int) -> np.ndarray:
        if (shape := self.anatomy.shapes[name]) != (length,):
            raise RoleqError(f"{name!r} has the shape {list(shape)}, and not {length} floats.")
        if (tensor := self.source.packed.kept[name]).dtype not in FLOAT_NAMES:
            raise RoleqError(f"{name!r} is {tensor.dtype}, not floats.")
        return float_values(tensor).astype(np.float32)
