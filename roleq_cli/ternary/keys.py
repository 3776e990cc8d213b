"""Conversions between values and keys, the bits in which a float type stores them."""

import numpy as np

from roleq_cli.errors import RoleqError
from roleq_cli.ternary.float_types import FloatType


def values_of(keys: np.ndarray, float_type: FloatType) -> np.ndarray:
    """The exact values, as float64 for that type and as float32 for the others."""
    if float_type is FloatType.BFLOAT16:
        return np.left_shift(keys, 16, dtype=np.uint32).view(np.float32)
    values = keys.view(float_type.value)
    return values.astype(np.float32) if float_type is FloatType.FLOAT16 else values


def keys_of(values: np.ndarray, float_type: FloatType) -> np.ndarray:
    """The keys of the nearest values of `float_type`, with ties to even."""
    with np.errstate(over="ignore"):
        if float_type is not FloatType.BFLOAT16:
            return values.astype(float_type.value).view(float_type.key_dtype)
        single = values.astype(np.float32)
    bits = single.view(np.uint32)
    if values.dtype == np.float64:
        # Round to odd first, so that rounding twice gives what rounding once would.
        bits = (bits - (np.abs(single) > np.abs(values))) | (single != values)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def magnitude_keys(keys: np.ndarray, float_type: FloatType) -> np.ndarray:
    """The keys without their signs, which order as the magnitudes do."""
    return keys & (float_type.sign_bit - 1)


def refuse_lost_values(keys: np.ndarray, nonzero: np.ndarray, float_type: FloatType) -> None:
    """Refuse keys that are infinite, or zero where the value was `nonzero`."""
    magnitudes = magnitude_keys(keys, float_type)
    if magnitudes.max() >= float_type.layout.infinity:
        raise RoleqError(f"has a value too large for {float_type}; choose a wider type.")
    if not magnitudes.all() and (nonzero & (magnitudes == 0)).any():
        raise RoleqError(f"has a value too small for {float_type}; choose a wider type.")


def float8_table(mantissa_bits: int, finite: bool, unsigned_zero: bool) -> np.ndarray:
    """The bfloat16 key of each of an 8-bit float's 256 values, all of which it holds exactly."""
    codes = np.arange(256)
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << mantissa_bits)
    bias = (1 << (6 - mantissa_bits)) - 1 + unsigned_zero
    significand = mantissa + (exponent > 0) * 2.0**mantissa_bits
    values = significand * 2.0 ** (np.maximum(exponent, 1) - bias - mantissa_bits)
    if unsigned_zero:
        values[0x80] = np.nan
    elif finite:
        values[codes & 0x7F == 0x7F] = np.nan
    else:
        top = exponent == exponent.max()
        values[top] = np.where(mantissa[top] == 0, np.inf, np.nan)
    return keys_of(np.where(codes & 0x80, -values, values).astype(np.float32), FloatType.BFLOAT16)


FLOAT8_TABLES = {
    "float8_e4m3fn": float8_table(3, finite=True, unsigned_zero=False),
    "float8_e5m2": float8_table(2, finite=False, unsigned_zero=False),
    "float8_e4m3fnuz": float8_table(3, finite=True, unsigned_zero=True),
    "float8_e5m2fnuz": float8_table(2, finite=True, unsigned_zero=True),
}
