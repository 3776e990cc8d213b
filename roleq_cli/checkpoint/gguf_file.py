"""The account of a GGUF file, from its header. The gguf library's reader takes seconds over a vocabulary."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from roleq_cli.checkpoint.accounts import Account
from roleq_cli.checkpoint.contents import Description, Fit
from roleq_cli.checkpoint.tensors import TensorSpec
from roleq_cli.errors import BadFileError, about, os_errors
from roleq_cli.ternary.bits import Bits, Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.roles import Axis, Role

WEIGHTS_KEY = "roleq.weights"  # each tensor's number of weights without its padding
MAX_ITEMS = 10_000_000  # keys, tensors and the strings in lists, together
_TRITS_IN_BLOCK = {GGMLQuantizationType.TQ1_0: 260, GGMLQuantizationType.TQ2_0: 256}  # that its bytes could hold
_WRITERS = (".attn_output.weight", ".ffn_down.weight")
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class _BlockLayout(Layout):
    """A matrix with a scale for each block of a row, whose bits follow from llama.cpp's type."""

    stored: Bits = Bits()  # noqa: RUF009  # frozen

    @property
    def bits(self) -> Bits:
        return self.stored


@dataclass(frozen=True)
class _BlockTensor(TensorSpec):
    weights: int
    stored_bytes: int

    @property
    def elements(self) -> int:
        return self.weights

    @property
    def size(self) -> int:
        return self.stored_bytes


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at, self._items = data, 0, 0

    def number(self, code: str) -> int:
        (value,) = struct.unpack_from(f"<{code}", self._data, self.at)
        self.at += struct.calcsize(code)
        return value

    def count(self) -> int:
        self._items += (count := self.number("Q"))
        if self._items > MAX_ITEMS:
            raise BadFileError(f"its header lists more than the limit of {MAX_ITEMS:,} items.")
        return count

    def text(self) -> bytes:
        length = self.number("Q")
        if self.at + length > len(self._data):
            raise ValueError
        self.at += length
        return self._data[self.at - length : self.at]

    def value(self) -> bytes | int | None:
        """Lists are passed over."""
        if (kind := self.number("I")) != GGUFValueType.ARRAY:
            return self.text() if kind == GGUFValueType.STRING else self.number(_SCALARS[kind])
        if (kind := self.number("I")) == GGUFValueType.STRING:
            for _ in range(self.count()):
                self.text()
        else:
            count = self.number("Q")
            self.at += count * struct.calcsize(_SCALARS[kind])
        return None


def _tensors(cursor: _Cursor, file_bytes: int) -> list[_BlockTensor]:
    if cursor.number("4s") != b"GGUF" or cursor.number("I") not in (2, 3):
        raise BadFileError("is not a little-endian GGUF file of version 2 or 3.")
    count, keys = cursor.count(), cursor.count()
    metadata = {cursor.text().decode(): cursor.value() for _ in range(keys)}
    unpadded, alignment = metadata.get(WEIGHTS_KEY, b""), metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(unpadded, bytes) or not isinstance(alignment, int):
        raise ValueError
    weights, tensors, end = list(map(int, unpadded.split())), [], 0
    for index in range(count):
        name, rank = cursor.text().decode(), cursor.number("I")
        shape = tuple(cursor.number("Q") for _ in range(min(rank, 4)))[::-1]
        if (number := cursor.number("I")) not in GGML_QUANT_SIZES:
            raise BadFileError(f"{name!r} has the type {number}, which the installed gguf package does not know.")
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        own, size = (
            weights[index] if len(weights) == count else math.prod(shape),
            math.prod(shape) // block * block_bytes,
        )
        if rank > 4 or shape[-1] % block or not 0 <= own <= math.prod(shape):
            raise ValueError
        tensors.append(_BlockTensor(name, kind.name, shape, own, size))
        end = max(end, cursor.number("Q") + size)
    if tensors and cursor.at + -cursor.at % alignment + max(end, sum(t.size for t in tensors)) > file_bytes:
        raise BadFileError("is cut short: its tensors end beyond the file.")
    return tensors


def _matrix(tensor: _BlockTensor) -> Description:
    kind = GGMLQuantizationType[tensor.dtype]
    blocks = tensor.size // GGML_QUANT_SIZES[kind][1]
    bits = Bits(tensor.weights, tensor.size - 2 * blocks, blocks * _TRITS_IN_BLOCK[kind] - tensor.weights, 2 * blocks)
    rows = math.prod(tensor.shape[:-1])
    layout = _BlockLayout((rows, tensor.shape[-1]), Axis.ROW, FloatType.FLOAT16, (rows,), stored=bits)
    role = Role.WRITER if tensor.name.endswith(_WRITERS) else Role.READER
    return Description(tensor.name, role, tensor.dtype, Fit.EXPORTED, layout)


def gguf_account(path: Path) -> Account:
    """The header's share includes the tokenizer and the gaps that align the tensors."""
    with os_errors(path), about(f"{path}:"), path.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                file_bytes = len(data)
                tensors = _tensors(_Cursor(data), file_bytes)
        except struct.error, ValueError, LookupError, ArithmeticError:
            raise BadFileError("is not a GGUF file, or its header is damaged or cut short.") from None
    ternary = {kind.name for kind in _TRITS_IN_BLOCK}
    matrices = tuple(_matrix(tensor) for tensor in tensors if tensor.dtype in ternary)
    kept = tuple(tensor for tensor in tensors if tensor.dtype not in ternary)
    return Account(str(path), bool(matrices), matrices, kept, 0, file_bytes - sum(tensor.size for tensor in tensors))
