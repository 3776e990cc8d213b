"""Checks of a packed file's data: checksums, byte values, padding, scales and bitmaps."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from xxhash import xxh3_64

from roleq_cli.checkpoint.packed_file import PackedFile
from roleq_cli.checkpoint.tensors import Tensor, dense_type
from roleq_cli.errors import BadFileError
from roleq_cli.ternary.bits import LARGEST_BYTE, TRITS_PER_BYTE
from roleq_cli.ternary.keys import magnitude_keys
from roleq_cli.ternary.packing import TRITS_OF_BYTE
from roleq_cli.ternary.workers import Workers, runs

# What is wrong with a chunk of a tensor, given whether it is the last.
_Rule = Callable[[np.ndarray, bool], str | None]


def _payload_fault(trits: int, chunk: np.ndarray, last: bool) -> str | None:
    if chunk.max() > LARGEST_BYTE:
        return f"holds the byte {chunk.max()}, and none above {LARGEST_BYTE} is valid"
    if last and TRITS_OF_BYTE[chunk[-1], (trits - 1) % TRITS_PER_BYTE + 1 :].any():
        return "has padding that is not zero trits"
    return None


def _float_fault(dtype: str, chunk: np.ndarray, last: bool) -> str | None:
    kind = dense_type(dtype)
    finite = magnitude_keys(chunk.view(kind.key_dtype), kind).max() < kind.layout.infinity
    return None if finite else "holds a value that is not finite"


def _bitmap_fault(bitmap: Tensor, units: int, covered: int, chunk: np.ndarray, last: bool) -> str | None:
    if not last:
        return None
    bits = np.unpackbits(bitmap.read(), bitorder="little")
    return f"does not mark {covered} of {units} units" if bits.sum() != covered or bits[units:].any() else None


def _rules(packed: PackedFile) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    for matrix in packed.contents.matrices:
        layout, (planes, cross) = matrix.layout, matrix.specs(packed.contents.separator)
        for covered, plane in zip(layout.plane_units, planes, strict=True):
            rules[plane.payload.name] = partial(_payload_fault, covered * layout.unit_length)
            rules[plane.scales.name] = partial(_float_fault, plane.scales.dtype)
            if plane.bitmap:
                bitmap = packed.file.tensors[plane.bitmap.name]
                rules[bitmap.name] = partial(_bitmap_fault, bitmap, layout.units, covered)
        if cross:
            rules[cross.name] = partial(_float_fault, cross.dtype)
    if rotation := packed.rotation_tensor:
        rules[rotation.name] = partial(_float_fault, rotation.dtype)
    return rules


def data_faults(packed: PackedFile, workers: Workers) -> Iterator[str]:
    """One line for each tensor that is damaged or invalid."""
    rules = _rules(packed)

    def fault(tensor: Tensor) -> str | None:
        rule, checksum, left, broken = rules.get(tensor.name), xxh3_64(), tensor.size, None
        for chunk in tensor.chunks():
            checksum.update(chunk.data)
            left -= len(chunk)
            broken = broken or (rule(chunk, not left) if rule else None)
        if checksum.hexdigest() != packed.checksums[tensor.name]:
            broken = "is damaged: it does not match its checksum"
        return broken and f"{tensor.label} {broken}."

    tensors = list(packed.file.tensors.values())
    # Threads only fight over the interpreter when the tensors are small.
    step = 8 if packed.file.size > len(tensors) << 17 else max(len(tensors), 1)
    for faults in workers.in_order(lambda run: list(map(fault, tensors[run])), runs(len(tensors), step)):
        yield from filter(None, faults)


def check_data(packed: PackedFile, workers: Workers) -> None:
    """Refuse a file that has any fault."""
    for fault in data_faults(packed, workers):
        raise BadFileError(fault)
