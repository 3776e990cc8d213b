"""Addresses, for intrinsics that emit LLVM instructions."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils


def element_pointer(context: Any, builder: Any, kind: Any, array: Any, indices: list[Any]) -> Any:
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), indices)


def prefetch_address(builder: Any, pointer: Any) -> None:
    """Ask for a cache line. The address need not be valid."""
    word, address = ir.IntType(32), builder.bitcast(pointer, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    builder.call(
        cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"),
        [address, word(0), word(3), word(1)],
    )
