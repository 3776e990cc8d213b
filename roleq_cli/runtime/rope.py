"""The angles of rotary position embeddings, from a config as transformers reads it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Rope:
    """A sequence longer than `short_length` has `long_frequencies` at all its positions."""

    frequencies: np.ndarray
    amplitude: float = 1.0
    long_frequencies: np.ndarray | None = None
    short_length: float = math.inf

    def angles(self, start: int, stop: int, is_long: bool) -> np.ndarray:
        """Cosines and sines, [positions, 2, pairs]."""
        frequencies = self.long_frequencies if is_long and self.long_frequencies is not None else self.frequencies
        turns = np.arange(start, stop)[:, None, None] * frequencies + np.array([[math.pi / 2], [0.0]])
        return (np.sin(turns) * self.amplitude).astype(np.float32)


@dataclass(frozen=True)
class RopeConfig:
    """What every kind of scaling has, wherever the config keeps it."""

    kind: str
    base: float
    factor: float
    original: int  # the context before scaling
    settings: dict[str, Any]

    @staticmethod
    def of(config: dict[str, Any]) -> RopeConfig:
        settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
        longest, key = config["max_position_embeddings"], "original_max_position_embeddings"
        original = config.get(key) or settings.get(key) or longest
        base = settings.get("rope_theta") or config.get("rope_theta") or 10_000.0
        kind = settings.get("rope_type") or settings.get("type") or "default"
        return RopeConfig(kind, base, settings.get("factor") or longest / original, original, settings)

    def plain(self, turned: int) -> np.ndarray:
        """The frequencies without scaling."""
        return self.base ** (-np.arange(0, turned, 2) / turned)


def _yarn(plain: np.ndarray, settings: dict[str, Any], base: float, original: int, factor: float) -> Rope:
    def pair_with(turns: float) -> float:
        """The pair that makes so many turns in the original context."""
        return len(plain) * math.log(original / (2 * math.pi * turns), base)

    def amplitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 1e-3), 0, 1)
    strengths = settings.get("mscale"), settings.get("mscale_all_dim")
    usual = amplitude(strengths[0]) / amplitude(strengths[1]) if strengths[0] and strengths[1] else amplitude(1)
    return Rope(plain * (1 - slowed + slowed / factor), settings.get("attention_factor") or usual)


def rope_of(config: dict[str, Any], head_size: int, partial: bool) -> Rope | None:
    """None for a kind of scaling that is not known here. Only some families turn a `partial` head."""
    rope = RopeConfig.of(config)
    settings, original, factor = rope.settings, rope.original, rope.factor
    share = settings.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1.0
    plain = rope.plain(int(head_size * share) if partial else head_size)
    match rope.kind:
        case "default" | "dynamic":  # the latter changes nothing within the context
            return Rope(plain)
        case "linear":
            return Rope(plain / factor)
        case "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = np.clip((original * plain / (2 * math.pi) - low) / (high - low), 0, 1)
            return Rope(plain * (kept + (1 - kept) / factor))
        case "yarn" if not partial:
            return _yarn(plain, settings, rope.base, original, factor)
        case "longrope":
            amplitude = settings.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), original))
            return Rope(plain / settings["short_factor"], amplitude, plain / settings["long_factor"], original)
    return None
