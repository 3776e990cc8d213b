"""What `generate` needs of whatever runs a model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from roleq_cli.errors import RoleqError


class Engine(Protocol):
    name: str

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those of the token after this sequence."""


def check_tokens(tokens: list[int], vocabulary: int) -> None:
    if not tokens or not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise RoleqError(f"the model takes one or more tokens below {vocabulary:,}.")


def shared_length(earlier: list[int], tokens: list[int]) -> int:
    """How many of the tokens, short of the last, begin the earlier sequence too."""
    most = min(len(earlier), len(tokens) - 1)
    return most if earlier[:most] == tokens[:most] else next(i for i in range(most) if earlier[i] != tokens[i])
