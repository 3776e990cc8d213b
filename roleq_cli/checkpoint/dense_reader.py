"""The dense tensors that a packed file stands for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from roleq_cli.checkpoint.contents import Description
from roleq_cli.checkpoint.packed_file import PackedFile
from roleq_cli.checkpoint.tensors import DTYPE_OF, Tensor, TensorSpec, dense_type
from roleq_cli.errors import about
from roleq_cli.ternary.expanding import dense_keys, rounded, row_runs
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.workers import Workers


def float_values(tensor: Tensor) -> np.ndarray:
    """A whole vector or matrix of floats."""
    weights = tensor.weights()
    return weights.values(slice(0, weights.shape[0])).reshape(tensor.shape)


@dataclass(frozen=True)
class DenseReader:
    """Gives matrices in `float_type`, or each in its source's type, with any stored rotation undone."""

    packed: PackedFile
    float_type: FloatType | None
    workers: Workers

    @cached_property
    def _rotated(self) -> set[str]:
        rotation = self.packed.contents.rotation
        return {*rotation.readers, *rotation.readers.values(), *rotation.writers} if rotation else set()

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The source's tensors, tied copies included."""
        contents, chosen = self.packed.contents, self.float_type and DTYPE_OF[self.float_type]
        specs = {
            name: TensorSpec(name, chosen if chosen and name in self._rotated else tensor.dtype, tensor.shape)
            for name, tensor in self.packed.kept.items()
        }
        for name, (first, *_) in contents.by_tensor.items():
            dtype = chosen or DTYPE_OF[dense_type(first.source_dtype)]
            specs[name] = TensorSpec(name, dtype, contents.source_shape(name))
        return specs | {a: TensorSpec(a, specs[name].dtype, specs[name].shape) for a, name in contents.ties.items()}

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """A tensor's data, in order."""
        name = self.packed.contents.ties.get(name, name)
        with about(f"{self.packed.file.path}: {name!r}"):
            if name in self._rotated:
                kind = dense_type(self.specs[name].dtype)
                yield from (rounded(values, kind, self.float_type is None) for values in self._unrotated(name))
            elif name in self.packed.kept:
                yield from self.packed.kept[name].chunks()
            else:
                for matrix in self.packed.contents.by_tensor[name]:
                    yield from self._matrix_chunks(matrix)

    def _matrix_chunks(self, matrix: Description) -> Iterator[np.ndarray]:
        own = dense_type(matrix.source_dtype)
        kind = self.float_type or own
        # Each run maps the payload anew, so that pages that are done with leave memory. In the source's
        # own type, a sum of planes beyond the largest value stands for a weight that was not.
        return self.workers.in_order(
            lambda rows: dense_keys(self.packed.matrix(matrix), rows, kind, saturate=kind is own),
            row_runs(self.packed.matrix(matrix)),
        )

    @cached_property
    def _rotation(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.packed.rotation_tensor is not None
        matrix = float_values(self.packed.rotation_tensor)
        return matrix, np.linalg.inv(matrix.astype(np.float64)).astype(np.float32)

    def _unrotated(self, name: str) -> Iterator[np.ndarray]:
        """A reader becomes W · diag(gain) · R⁻¹, a writer R · W, and a gain one."""
        rotation, kept = self.packed.contents.rotation, self.packed.kept
        assert rotation is not None
        forward, inverse = self._rotation
        reads = name in rotation.readers
        if not reads and name not in rotation.writers:
            yield np.full(kept[name].shape, 1.0 - rotation.gain_offset)
            return
        left = inverse.T * (float_values(kept[rotation.readers[name]]) + rotation.gain_offset) if reads else forward
        if name in kept:  # a router, a bias or an embedding: the stream runs along its last axis
            yield float_values(kept[name]) @ left.T
        for matrix in map(self.packed.matrix, self.packed.contents.by_tensor.get(name, ())):
            if reads == matrix.layout.transposed:  # the stream runs down the stored columns
                yield left @ matrix.dense()
            else:
                yield from (matrix.dense(rows) @ left.T for rows in row_runs(matrix))
