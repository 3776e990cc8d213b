"""The limit on a conversion's size: bits per block weight, or bytes of the whole output."""

import math
import re
from dataclasses import dataclass, replace

from roleq_cli.conversion.output_plan import OutputPlan, PlaneUnits
from roleq_cli.conversion.recipes import DEFAULT_BITS, Stage
from roleq_cli.errors import RoleqError
from roleq_cli.ternary.bits import total_bits

MOST_PLANES = 3
_BITS_FOR_FOUR_END_PLANES = 3.0
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Bytes from a text such as 500MB (powers of 1,000) or 1.5GiB (powers of 1,024)."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", str(size).strip().lower())):
        raise RoleqError(f"--size: {size!r} is not a size such as 500MB or 1.2GB.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])


def block_bits(plan: OutputPlan, plane_units: PlaneUnits) -> float:
    return total_bits(plan.layout(*item).bits for item in plane_units.items()).bits_per_weight or 0.0


@dataclass(frozen=True)
class Budget:
    limit: float
    in_bytes: bool

    @staticmethod
    def parse(bits: float | None, size: int | str | None) -> Budget:
        if bits is not None and size is not None:
            raise RoleqError("give --bits or --size, not both.")
        if bits is not None and not math.isfinite(bits):
            raise RoleqError(f"--bits must be a number, not {bits}.")
        return Budget(DEFAULT_BITS if bits is None else bits, False) if size is None else Budget(parse_size(size), True)

    def cost(self, plan: OutputPlan, plane_units: PlaneUnits) -> float:
        return plan.planned_header(plane_units).file_bytes if self.in_bytes else block_bits(plan, plane_units)

    def allows(self, plan: OutputPlan, plane_units: PlaneUnits) -> bool:
        return self.cost(plan, plane_units) <= self.limit

    def expected_bits(self, plan: OutputPlan) -> float:
        """About how many bits a block weight will have."""
        least, most = (plan.full(planes) for planes in (1, MOST_PLANES if plan.recipe.runs(Stage.PLANES) else 1))
        bits = self.limit
        if self.in_bytes:
            weights = plan.original.anatomy.block_weights
            bits = block_bits(plan, least) + 8 * (self.limit - self.cost(plan, least)) / weights
        return min(bits, block_bits(plan, most))

    def fitted(self, plan: OutputPlan) -> OutputPlan:
        """The plan with as much as this budget affords. Refuses a budget that affords too little."""
        if not self.allows(plan, plan.full(1)):
            plan = replace(plan, affords_cross_scales=False)
        if (least := self.cost(plan, plan.full(1))) > self.limit:
            wanted = f"--size {self.limit:,.0f} bytes" if self.in_bytes else f"--bits {self.limit:g}"
            enough = (
                f"{math.ceil(least / 1e3) / 1e3:g}MB ({least:,} bytes)"
                if self.in_bytes
                else math.ceil(least * 1e4) / 1e4
            )
            raise RoleqError(f"{plan.original.source.label}: {wanted} cannot be met; the least that can is {enough}.")
        richer = replace(plan, end_planes=4)
        return richer if self.expected_bits(richer) >= _BITS_FOR_FOUR_END_PLANES else plan
