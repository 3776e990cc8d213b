"""The floating-point types in which scales and dense weights are stored."""

from typing import NamedTuple

from roleq_cli.choices import Choice


class FloatLayout(NamedTuple):
    """The bit fields of an IEEE-style type, in a form that kernels take."""

    mantissa_bits: int
    bias: int
    infinity: int


class FloatType(Choice):
    """A float type. NumPy has no bfloat16, so values of any type travel as *keys*: their bits, unsigned."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def size(self) -> int:
        return int(self[-2:]) // 8

    @property
    def key_dtype(self) -> str:
        return f"<u{self.size}"

    @property
    def sign_bit(self) -> int:
        return 1 << (8 * self.size - 1)

    @property
    def layout(self) -> FloatLayout:
        return _LAYOUTS[self]


_LAYOUTS = {
    FloatType.FLOAT64: FloatLayout(52, 1023, 0x7FF << 52),
    FloatType.FLOAT32: FloatLayout(23, 127, 0xFF << 23),
    FloatType.FLOAT16: FloatLayout(10, 15, 0x1F << 10),
    FloatType.BFLOAT16: FloatLayout(7, 127, 0xFF << 7),
}
