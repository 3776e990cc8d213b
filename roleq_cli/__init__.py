"""RoleQ: model weights as ternary codes, five to a byte, with scales on the axis that a role calls for."""

# NumPy, numba and torch would slow every command's start.
lazy from roleq_cli.checkpoint.accounting import account
lazy from roleq_cli.checkpoint.quantizing import quantize
lazy from roleq_cli.checkpoint.unpacking import unpack
lazy from roleq_cli.checkpoint.verifying import verify
lazy from roleq_cli.conversion.converting import convert
lazy from roleq_cli.errors import MissingRolesError, RoleqError
lazy from roleq_cli.evaluation.evaluating import eval
lazy from roleq_cli.gguf_export.exporting import export
lazy from roleq_cli.progress import Note, Step
lazy from roleq_cli.runtime.generating import Chat, generate
lazy from roleq_cli.ternary.bits import Bits
lazy from roleq_cli.ternary.fitting import fit
lazy from roleq_cli.ternary.matrix import TernaryMatrix
lazy from roleq_cli.ternary.packing import pack_trits, unpack_trits
lazy from roleq_cli.ternary.roles import Role

__version__ = "0.1.0"
__all__ = [
    "Bits",
    "Chat",
    "MissingRolesError",
    "Note",
    "Role",
    "RoleqError",
    "Step",
    "TernaryMatrix",
    "account",
    "convert",
    "eval",
    "export",
    "fit",
    "generate",
    "pack_trits",
    "quantize",
    "unpack",
    "unpack_trits",
    "verify",
]
