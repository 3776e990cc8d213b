"""The sizes of an exported model, whose rows must be whole blocks, and where the real units lie among zeros."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from roleq_cli.checkpoint.anatomy import Anatomy
from roleq_cli.gguf_export.encodings import BLOCK
from roleq_cli.runtime.lean_settings import Settings


@dataclass(frozen=True, eq=False)
class Span:
    """An axis of `length` indices, of which the model's own take `places`, in order."""

    length: int
    places: np.ndarray

    @staticmethod
    def leading(own: int, length: int) -> Span:
        return Span(length, np.arange(own))

    def spread(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """The values at their places along an axis, with zeros between."""
        if np.array_equal(self.places, np.arange(self.length)):
            return values
        padded = np.zeros((*values.shape[:axis], self.length, *values.shape[axis + 1 :]), values.dtype)
        padded.swapaxes(0, axis)[self.places] = values.swapaxes(0, axis)
        return padded

    def paired(self, head_size: int) -> Span:
        """For a RoPE that turns neighbours together, where transformers turns a head's two halves."""
        head, index = np.divmod(self.places, head_size)
        half, pair = np.divmod(index, head_size // 2)
        return Span(self.length, head * head_size + 2 * pair + half)


@dataclass(frozen=True)
class Padding:
    stream: Span
    hidden: Span
    queries: Span
    values: Span


def _whole_blocks(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def least_padding(anatomy: Anatomy, settings: Settings, square_attention: bool) -> Padding:
    """Idle heads are added to each group, or as further groups, whichever makes fewer weights."""
    size, groups, width = settings.head_size, settings.value_heads, anatomy.width
    members, hidden = settings.heads // groups, anatomy.halves[1].branches[0].writer.shape[1]
    least = width if square_attention else 0
    spare = range(BLOCK // math.gcd(size, BLOCK) + -(-least // size))
    choices = [(groups + more_groups, members + more) for more_groups, more in product(spare, spare)]
    all_groups, all_members = min(
        ((g, m) for g, m in choices if g * m * size % BLOCK == 0 and g * m * size >= least),
        key=lambda choice: (choice[0] * (choice[1] + 1), choice),
    )
    attended = all_groups * all_members * size
    queries = np.arange(attended).reshape(all_groups, all_members, size)[:groups, :members].flatten()
    return Padding(
        Span.leading(width, attended if square_attention else _whole_blocks(width)),
        Span.leading(hidden, _whole_blocks(hidden)),
        Span(attended, queries),
        Span.leading(groups * size, all_groups * size),
    )
