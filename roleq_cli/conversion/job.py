"""What every stage of one conversion is given."""

from dataclasses import dataclass

import torch
from xxhash import xxh32_intdigest

from roleq_cli.conversion.network import Network
from roleq_cli.conversion.original import Original
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.recipes import Recipe
from roleq_cli.conversion.team import Team
from roleq_cli.conversion.work import Work
from roleq_cli.progress import Progress


@dataclass(frozen=True)
class Job:
    plan: OutputPlan
    network: Network
    work: Work
    team: Team
    seed: int
    progress: Progress

    @property
    def original(self) -> Original:
        return self.plan.original

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    def seed_for(self, purpose: str) -> int:
        """Each purpose has its own random numbers, so that a resumed run draws the same ones."""
        return xxh32_intdigest(f"{self.seed} {purpose}".encode())

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed_for(purpose))
