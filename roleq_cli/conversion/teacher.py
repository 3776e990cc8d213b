"""The float model that a conversion learns from."""

from dataclasses import dataclass

from torch import Tensor

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.conversion.job import Job


@dataclass(frozen=True)
class Teacher:
    """The rotated float model, which lies in the work folder and is loaded a part at a time."""

    job: Job

    def weights(self, *halves: Half) -> dict[Site, Tensor]:
        files = ((half, self.job.work.load(f"rotated.{half.module}")) for half in halves)
        return {site: tensors[site.path] for half, tensors in files for site in half.sites}

    def ends(self) -> tuple[Tensor, Tensor]:
        """The embedding and the head."""
        tensors, anatomy = self.job.work.load("rotated.ends"), self.job.original.anatomy
        return tensors[anatomy.embedding], tensors[anatomy.head]
