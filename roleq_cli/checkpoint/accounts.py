"""The account of a file, or of several together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from roleq_cli.checkpoint.contents import Description
from roleq_cli.checkpoint.packed_file import PackedHeader
from roleq_cli.checkpoint.tensors import TensorSpec
from roleq_cli.ternary.bits import Bits, total_bits


@dataclass(frozen=True)
class Account:
    """Payload, scales, indices, kept tensors, rotation and header add up to `file_bytes`."""

    path: str
    packed: bool
    matrices: tuple[Description, ...]
    kept: tuple[TensorSpec, ...]
    rotation_bytes: int
    header_bytes: int

    @cached_property
    def bits(self) -> Bits:
        return total_bits(matrix.layout.bits for matrix in self.matrices)

    @property
    def bits_per_weight(self) -> float | None:
        """8 × (payload + scales + indices) / quantized weights."""
        return self.bits.bits_per_weight

    @cached_property
    def block_bits_per_weight(self) -> float | None:
        """The same over the blocks' matrices alone."""
        return total_bits(matrix.layout.bits for matrix in self.matrices if matrix.in_block).bits_per_weight

    @property
    def kept_bytes(self) -> int:
        return sum(tensor.size for tensor in self.kept)

    @property
    def kept_weights(self) -> int:
        return sum(tensor.elements for tensor in self.kept)

    @property
    def file_bytes(self) -> int:
        return self.bits.stored_bytes + self.kept_bytes + self.rotation_bytes + self.header_bytes

    @property
    def file_bits_per_weight(self) -> float | None:
        """8 × the file's size / all weights, quantized or kept."""
        weights = self.bits.weights + self.kept_weights
        return 8 * self.file_bytes / weights if weights else None


def planned_account(path: Path, header: PackedHeader) -> Account:
    """The account of a file that is yet to be written."""
    contents = header.contents
    others = {spec.name: spec for spec in header.others}
    rotation_bytes = others.pop(contents.rotation_name).size if contents.rotation else 0
    return Account(str(path), True, contents.matrices, tuple(others.values()), rotation_bytes, header.header_bytes)


def total_account(accounts: Iterable[Account]) -> Account:
    accounts = list(accounts)
    if len(accounts) == 1:
        return accounts[0]
    return Account(
        "all files",
        any(one.packed for one in accounts),
        tuple(matrix for one in accounts for matrix in one.matrices),
        tuple(tensor for one in accounts for tensor in one.kept),
        sum(one.rotation_bytes for one in accounts),
        sum(one.header_bytes for one in accounts),
    )
