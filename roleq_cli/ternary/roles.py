"""Roles, and the axis on which each puts its scales."""

from roleq_cli.choices import Choice


class Role(Choice):
    """What a matrix does with the residual stream."""

    READER = "reader"
    WRITER = "writer"
    KEEP = "keep"


class Axis(Choice):
    """What a unit is: a row or a column."""

    ROW = "row"
    COLUMN = "column"

    def flipped(self, transposed: bool = True) -> Axis:
        """This axis as seen in the transposed matrix, if `transposed`."""
        return Axis.ROW if (self is Axis.ROW) != transposed else Axis.COLUMN

    def units_and_length(self, shape: tuple[int, int]) -> tuple[int, int]:
        """How many units a matrix of this shape has, and how long each is."""
        return shape if self is Axis.ROW else (shape[1], shape[0])


class AxisRule(Choice):
    """How the axis of an `[out, in]` matrix is chosen."""

    ROLE = "role"
    ROW = "row"
    COLUMN = "column"

    def axis_for(self, role: Role) -> Axis:
        if self is AxisRule.ROLE:
            return Axis.COLUMN if role is Role.WRITER else Axis.ROW
        return Axis(self.value)
