"""An account as tables and as JSON."""

from collections.abc import Callable, Iterable
from typing import Any

from roleq_cli.checkpoint.role_rules import kind_of
from roleq_cli.commands.terminal import figure, show, show_table
from roleq_cli.ternary.bits import LOWER_BOUND_BITS, Bits, total_bits
lazy from roleq_cli.checkpoint.accounts import Account
lazy from roleq_cli.checkpoint.contents import Description


def grouped[Item](items: Iterable[Item], name: Callable[[Item], str], every: bool) -> list[tuple[str, list[Item]]]:
    """Items whose names differ only in numbers go together, unless `every` one is asked for."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(name(item) if every else kind_of(name(item)), []).append(item)
    return [(kind if len(members) > 1 else name(members[0]), members) for kind, members in groups.items()]


def _bits_json(bits: Bits) -> dict[str, Any]:
    return vars(bits) | {"bits_per_weight": bits.bits_per_weight}


def matrix_json(matrix: Description) -> dict[str, Any]:
    layout = matrix.layout
    return {
        "name": matrix.name,
        "member": matrix.member,
        "shape": layout.shape,
        "role": matrix.role,
        "axis": layout.axis,
        "transposed": layout.transposed,
        "planes": len(layout.plane_units),
        "fit": matrix.fit,
    } | _bits_json(layout.bits)


def total_json(account: Account) -> dict[str, Any]:
    keys = ("kept_weights", "kept_bytes", "rotation_bytes", "header_bytes", "file_bytes")
    keys_of_ratios = ("block_bits_per_weight", "file_bits_per_weight")
    return _bits_json(account.bits) | {key: getattr(account, key) for key in (*keys, *keys_of_ratios)}


def account_json(account: Account) -> dict[str, Any]:
    return {
        "packed": account.packed,
        "total": total_json(account),
        "matrices": [matrix_json(matrix) for matrix in account.matrices],
        "kept": [{"name": t.name, "dtype": t.dtype, "shape": t.shape, "bytes": t.size} for t in account.kept],
    }


def show_tensors(account: Account, every: bool) -> None:
    """The tables of ternary matrices and of kept tensors."""
    if account.matrices:
        rows = []
        for kind, members in grouped(account.matrices, lambda matrix: matrix.title, every):
            bits = total_bits(matrix.layout.bits for matrix in members)
            role = "/".join(sorted({matrix.role for matrix in members}))
            rows.append(
                (kind, role, len(members), bits.payload_bytes, bits.scale_bytes, figure(bits.bits_per_weight, 3))
            )
        show_table(("Matrices", "Role", "Count", "Payload", "Scales", "Bits"), rows, text_columns=2)
        show()
    if account.kept:
        kept = [
            (
                kind,
                "/".join(sorted({t.dtype for t in same})),
                len(same),
                sum(t.elements for t in same),
                sum(t.size for t in same),
            )
            for kind, same in grouped(account.kept, lambda tensor: tensor.name, every)
        ]
        show_table(("Kept tensors" if account.packed else "Tensors", "Type", "Count", "Weights", "Bytes"), kept, 2)
        show()


def show_total(account: Account) -> None:
    """Parts that add up to the size, and the bits per weight."""
    bits, total = account.bits, account.file_bytes
    parts = [("Kept tensors" if account.packed else "Tensors", account.kept_bytes), ("Header", account.header_bytes)]
    if account.packed:
        payload = f"Payload, with {bits.padding_trits:,} trits of padding"
        parts[:0] = [(payload, bits.payload_bytes), ("Scales", bits.scale_bytes), ("Indices", bits.index_bytes)]
    if account.rotation_bytes:
        parts.insert(-1, ("Rotation", account.rotation_bytes))
    rows = [(name, count, f"{count / total:.2%}") for name, count in parts]
    show_table(("Part", "Bytes", "Share"), [*rows, (), ("Total", total, "100.00%")])
    show()
    ratios = [("Whole file", bits.weights + account.kept_weights, figure(account.file_bits_per_weight))]
    if bits.weights:
        if account.block_bits_per_weight not in (None, account.bits_per_weight):
            blocks = sum(matrix.layout.bits.weights for matrix in account.matrices if matrix.in_block)
            ratios.insert(0, ("Blocks' matrices", blocks, figure(account.block_bits_per_weight)))
        ratios.insert(0, ("Quantized weights", bits.weights, figure(account.bits_per_weight)))
    bound = [(), ("log2(3), a lower bound", "", figure(LOWER_BOUND_BITS))] if bits.weights else []
    show_table(("", "Weights", "Bits per weight"), [*ratios, *bound])
