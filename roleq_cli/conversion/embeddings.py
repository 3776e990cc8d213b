"""The embedding and the head, in several planes with a unit for each token."""

from dataclasses import replace

import torch
from torch import Tensor

from roleq_cli.conversion.codes import scale_type_for
from roleq_cli.conversion.feedback import Curvature
from roleq_cli.conversion.grid import round_to_grid
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.sensitivity import head_hessian
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import Step
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.expanding import row_runs
from roleq_cli.ternary.fitting import fit
from roleq_cli.ternary.keys import keys_of
from roleq_cli.ternary.matrix import Plane, TernaryMatrix
from roleq_cli.ternary.packing import pack_trits
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import runs

_BAND_ROWS = 4096


def _shaped_planes(job: Job, head: Tensor, layout: Layout) -> tuple[Plane, ...] | None:
    """Error feedback on the head's inputs, most of which lie along a few directions."""
    if not (curvature := Curvature.of(head_hessian(job), job.recipe.damping)):
        return None
    planes = job.plan.end_planes
    depths, scales = torch.full((len(head),), planes), torch.empty(planes, len(head))
    trits = torch.empty(planes, *head.shape, dtype=torch.int8)
    for rows in runs(len(head), _BAND_ROWS):
        rounding = round_to_grid(head[rows].to(job.team.device).float(), curvature, None, Axis.ROW, depths[rows], False)
        trits[:, rows], scales[:, rows] = rounding.trits, rounding.scales
    keys = keys_of(scales.numpy(), layout.scale_type)
    return tuple(Plane(pack_trits(plane.numpy()), own) for plane, own in zip(trits, keys, strict=True))


def _packed(job: Job, name: str, weight: Tensor) -> TernaryMatrix:
    peaks = torch.linalg.vector_norm(weight, torch.inf, dim=1)
    least = float(peaks.where(peaks > 0, peaks.max()).min())  # a token that was never trained can be nearly zero
    layout = replace(job.plan.end_layout(name), scale_type=scale_type_for(float(peaks.max()), least))

    def compute() -> Tensors:
        job.progress(Step("packing the embeddings", 0, 1))
        planes, threads = job.plan.end_planes, torch.get_num_threads()
        shaped = job.plan.shapes_head and name == job.original.anatomy.head and _shaped_planes(job, weight, layout)
        fitted = shaped or fit(weight, "reader", planes=planes, scale_dtype=layout.scale_type, threads=threads).planes
        return {
            "payloads": torch.stack([torch.from_numpy(plane.payload) for plane in fitted]),
            "scales": torch.stack([torch.from_numpy(plane.scale_keys) for plane in fitted]),
        }

    saved = job.work.once(f"packed.{name}", compute)
    return TernaryMatrix(layout, tuple(map(Plane, saved["payloads"].numpy(), saved["scales"].numpy(), strict=True)))


def load_packed_ends(job: Job, ends: dict[str, TernaryMatrix], dtype: torch.dtype) -> None:
    dense = {name: torch.empty(matrix.shape, dtype=dtype) for name, matrix in ends.items()}
    for name, matrix in ends.items():
        for rows in row_runs(matrix):
            dense[name][rows] = torch.from_numpy(matrix.dense(rows))
    job.network.load_ends(dense[job.original.anatomy.embedding], dense[job.original.anatomy.head])


def pack_ends(job: Job, teacher: Teacher) -> dict[str, TernaryMatrix]:
    """Pack them, and put what they then are into the network."""
    if not job.plan.packed_ends:
        return {}
    ends = {
        name: _packed(job, name, weight)
        for name, weight in zip(job.original.anatomy.ends, teacher.ends(), strict=False)
    }
    load_packed_ends(job, ends, job.network.arithmetic.dtype)
    return ends
