"""The settings of a conversion. A recipe and an effort name one record of them."""

from dataclasses import dataclass, replace

from roleq_cli.choices import Choice
from roleq_cli.ternary.roles import AxisRule

DEFAULT_BITS = 2.93  # the least measured at which a 1.7B answers everyday questions well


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


class Target(Choice):
    """What is to run the model."""

    ROLEQ = "roleq"
    GGUF = "gguf"


class Ranking(Choice):
    """What decides which units get further planes."""

    FISHER = "fisher"
    AFTER_FEEDBACK = "after feedback"  # Fisher's, times the share of the loss that error feedback will leave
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
    ridge: float = 0.0  # each channel is damped further by this × channels / tokens of its own energy
    openings: int = 0  # short sequences beside the windows, for the sake of their first tokens
    steps: int = 400
    step_windows: int = 8
    rate: float = 3e-3
    full_rate_divergence: float = 0.0  # a student that starts nearer than this learns more slowly
    fresh_lessons: bool = False  # whether distillation keeps off the text that error feedback has seen
    drift_correction: bool = False
    two_sided: bool = False  # whether both axes have scales and error feedback
    axis: AxisRule = AxisRule.ROLE
    target: Target = Target.ROLEQ
    skipped: frozenset[Stage] = frozenset()

    @property
    def feeds_back_on_both_sides(self) -> bool:
        return self.two_sided and self.runs(Stage.FEEDBACK)

    def split(self, windows: int) -> tuple[int, int]:
        """Of so many windows: how many error feedback sees, and how many are not held out."""
        training = windows - min(self.held_out_windows, windows // 4)
        return min(self.feedback_windows, training * 2 // 3 if self.fresh_lessons else training), training

    def for_workers(self, count: int) -> Recipe:
        """With enough text that no worker is idle. A step then learns from more, in the same time."""

        def shared(windows: int) -> int:
            return -(-windows // count) * count

        amounts = ("ranking_windows", "feedback_windows", "step_windows")
        return replace(self, **{name: shared(getattr(self, name)) for name in amounts})  # type: ignore[arg-type]

    def runs(self, stage: Stage) -> bool:
        return stage not in self.skipped and (stage, self.target) != (Stage.PLANES, Target.GGUF)


_QUICK = Recipe(
    text_windows=80,
    held_out_windows=4,
    rotation_steps=40,
    ranking_windows=6,
    feedback_windows=48,
    damping=0.03,
    steps=80,
    step_windows=1,
    rate=1e-2,
    full_rate_divergence=4.0,
)
_STANDARD = replace(
    _QUICK, text_windows=256, rotation_steps=80, ranking_windows=12, feedback_windows=96, steps=256, rate=7e-3
)
# Drift correction learns its text by heart, so it wants more of it, and distillation wants other text.
_BEST = replace(
    _QUICK,
    drift_correction=True,
    two_sided=True,
    fresh_lessons=True,
    damping=0.1,
    ridge=4.0,
    ranking=Ranking.AFTER_FEEDBACK,
    rate=5e-3,
)

RECIPES = {
    (RecipeName.PAPER, Effort.QUICK): _QUICK,
    (RecipeName.PAPER, Effort.STANDARD): _STANDARD,
    (RecipeName.PAPER, Effort.THOROUGH): Recipe(),
    (RecipeName.BEST, Effort.QUICK): replace(
        _BEST, text_windows=164, ranking_windows=16, feedback_windows=96, openings=1024, steps=64
    ),
    (RecipeName.BEST, Effort.STANDARD): replace(
        _BEST, text_windows=480, rotation_steps=80, ranking_windows=24, feedback_windows=256, openings=2048, steps=224
    ),
    (RecipeName.BEST, Effort.THOROUGH): replace(
        _BEST,
        text_windows=1536,
        held_out_windows=8,
        rotation_steps=400,
        ranking_windows=128,
        feedback_windows=512,
        openings=4096,
        steps=400,
        step_windows=8,
    ),
}
