"""What `generate` needs of whatever runs a model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Engine(Protocol):
    name: str

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those of the token after this sequence."""


def shared_length(earlier: list[int], tokens: list[int]) -> int:
    """How many of the tokens, short of the last, begin the earlier sequence too."""
    most = min(len(earlier), len(tokens) - 1)
    return most if earlier[:most] == tokens[:most] else next(i for i in range(most) if earlier[i] != tokens[i])
