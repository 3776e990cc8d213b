"""RoleQ: model weights as ternary codes, five to a byte, with scales on the axis that a role calls for."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Each name is imported on first use: NumPy, numba and torch would slow every command's start.
_HOMES = {
    "Bits": "ternary.bits",
    "Chat": "runtime.generating",
    "MissingRolesError": "errors",
    "Note": "progress",
    "Role": "ternary.roles",
    "RoleqError": "errors",
    "Step": "progress",
    "TernaryMatrix": "ternary.matrix",
    "account": "checkpoint.accounting",
    "convert": "conversion.converting",
    "eval": "evaluation.evaluating",
    "export": "gguf_export.exporting",
    "fit": "ternary.fitting",
    "generate": "runtime.generating",
    "pack_trits": "ternary.packing",
    "quantize": "checkpoint.quantizing",
    "unpack": "checkpoint.unpacking",
    "unpack_trits": "ternary.packing",
    "verify": "checkpoint.verifying",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from roleq_cli.checkpoint.accounting import account as account
    from roleq_cli.checkpoint.quantizing import quantize as quantize
    from roleq_cli.checkpoint.unpacking import unpack as unpack
    from roleq_cli.checkpoint.verifying import verify as verify
    from roleq_cli.conversion.converting import convert as convert
    from roleq_cli.errors import MissingRolesError as MissingRolesError
    from roleq_cli.errors import RoleqError as RoleqError
    from roleq_cli.evaluation.evaluating import eval as eval
    from roleq_cli.gguf_export.exporting import export as export
    from roleq_cli.progress import Note as Note
    from roleq_cli.progress import Step as Step
    from roleq_cli.runtime.generating import Chat as Chat
    from roleq_cli.runtime.generating import generate as generate
    from roleq_cli.ternary.bits import Bits as Bits
    from roleq_cli.ternary.fitting import fit as fit
    from roleq_cli.ternary.matrix import TernaryMatrix as TernaryMatrix
    from roleq_cli.ternary.packing import pack_trits as pack_trits
    from roleq_cli.ternary.packing import unpack_trits as unpack_trits
    from roleq_cli.ternary.roles import Role as Role
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
