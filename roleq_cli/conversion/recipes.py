"""The settings of a conversion. A recipe and an effort name one record of them."""

from dataclasses import dataclass, replace

from roleq_cli.choices import Choice
from roleq_cli.ternary.roles import AxisRule

DEFAULT_BITS = 2.93


class Stage(Choice):
    ROTATION = "rotation"
    FEEDBACK = "feedback"
    REFIT = "refit"
    PLANES = "planes"
    DISTILLATION = "distillation"


class Effort(Choice):
    QUICK = "quick"
    STANDARD = "standard"
    THOROUGH = "thorough"


class RecipeName(Choice):
    BEST = "best"
    PAPER = "paper"


class Ranking(Choice):
    """What decides which units get further planes."""

    FISHER = "fisher"
    HESSIAN = "hessian"
    RANDOM = "random"


@dataclass(frozen=True)
class Recipe:
    """Amounts of text are in windows. The defaults are the paper's settings."""

    window: int = 512  # tokens
    text_windows: int = 512
    held_out_windows: int = 8
    rotation_steps: int = 400
    ranking: Ranking = Ranking.FISHER
    ranking_windows: int = 128
    feedback_windows: int = 512
    damping: float = 0.01  # of the Hessian's mean diagonal
    steps: int = 400
    step_windows: int = 8
    rate: float = 3e-3
    drift_correction: bool = False
    cross_scales: bool = False
    axis: AxisRule = AxisRule.ROLE
    skipped: frozenset[Stage] = frozenset()

    def runs(self, stage: Stage) -> bool:
        return stage not in self.skipped


_PAPER = {
    Effort.QUICK: Recipe(
        text_windows=112,
        held_out_windows=4,
        rotation_steps=40,
        ranking_windows=6,
        feedback_windows=48,
        damping=0.1,
        steps=112,
        step_windows=1,
        rate=2e-2,
    ),
    Effort.STANDARD: Recipe(
        rotation_steps=120,
        ranking_windows=32,
        feedback_windows=192,
        damping=0.03,
        steps=512,
        step_windows=1,
        rate=1.5e-2,
    ),
    Effort.THOROUGH: Recipe(),
}


def recipe_for(name: RecipeName, effort: Effort) -> Recipe:
    paper = _PAPER[effort]
    return paper if name is RecipeName.PAPER else replace(paper, drift_correction=True, cross_scales=True)
