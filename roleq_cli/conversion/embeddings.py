"""The embedding and the head, in jointly fitted planes with a unit for each token."""

from dataclasses import replace

import torch
from torch import Tensor

from roleq_cli.conversion.codes import scale_type_for
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.rotation import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Step
from roleq_cli.ternary.expanding import row_runs
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.matrix import Plane, TernaryMatrix


def _packed(job: Job, name: str, weight: Tensor) -> TernaryMatrix:
    layout = replace(job.plan.end_layout(name), scale_type=scale_type_for(float(weight.abs().max())))

    def compute() -> Tensors:
        job.progress(Step("packing the embeddings", 0, 1))
        planes, threads = job.plan.end_planes, torch.get_num_threads()
        fitted = fit(weight, "reader", planes=planes, scale_dtype=layout.scale_type, threads=threads).planes
        return {
            "payloads": torch.stack([torch.from_numpy(plane.payload) for plane in fitted]),
            "scales": torch.stack([torch.from_numpy(plane.scale_keys) for plane in fitted]),
        }

    saved = job.work.once(f"packed.{name}", compute)
    return TernaryMatrix(layout, tuple(map(Plane, saved["payloads"].numpy(), saved["scales"].numpy())))


def load_packed_ends(job: Job, ends: dict[str, TernaryMatrix], dtype: torch.dtype) -> None:
    dense = {name: torch.empty(matrix.shape, dtype=dtype) for name, matrix in ends.items()}
    for name, matrix in ends.items():
        for rows in row_runs(matrix):
            dense[name][rows] = torch.from_numpy(matrix.dense(rows))
    job.network.load_ends(dense[job.original.anatomy.embedding], dense[job.original.anatomy.head])


def pack_ends(job: Job, teacher: Teacher) -> dict[str, TernaryMatrix]:
    """Pack them, and put what they then are into the network."""
    ends = {
        name: _packed(job, name, weight)
        for name, weight in zip(job.original.anatomy.ends, teacher.ends(), strict=False)
    }
    load_packed_ends(job, ends, job.network.arithmetic.dtype)
    return ends
