"""Choosing the next token."""

import numpy as np

from roleq_cli.errors import RoleqError

TOP_TOKENS = 40
TOP_CHANCE = 0.95


def sample(logits: np.ndarray, temperature: float, random: np.random.Generator) -> int:
    """The likeliest at temperature 0; otherwise a draw from the fewest of the top 40 that hold 95% of their chance."""
    if not np.isfinite(logits[likeliest := logits.argmax()]):
        raise RoleqError("the model's logits are not finite.")
    if temperature == 0:
        return int(likeliest)
    top = np.flatnonzero(logits >= np.partition(logits, -min(TOP_TOKENS, len(logits)))[-min(TOP_TOKENS, len(logits))])
    top = top[np.argsort(-logits[top], kind="stable")]
    with np.errstate(over="ignore"):
        chances = np.exp((logits[top] - logits[likeliest]).astype(float) / temperature).cumsum()
    reach = chances[np.searchsorted(chances, TOP_CHANCE * chances[-1])]
    return int(top[np.searchsorted(chances, random.random() * reach)])
