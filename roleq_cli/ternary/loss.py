"""The error ‖W − Ŵ‖² / ‖W‖², gathered in parts without overflow."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Loss:
    """‖W‖² and ‖W − Ŵ‖², both over the square of `peak`, since they may not fit a float themselves."""

    peak: float = 0.0
    energy: float = 0.0
    lost: float = 0.0

    @property
    def error(self) -> float:
        return self.lost / self.energy if self.energy else math.inf if self.lost else 0.0

    def __add__(self, other: Loss) -> Loss:
        large, small = (self, other) if self.peak >= other.peak else (other, self)
        share = (small.peak / large.peak) ** 2 if large.peak else 1.0
        return Loss(large.peak, large.energy + share * small.energy, large.lost + share * small.lost)
