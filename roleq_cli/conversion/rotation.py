"""Fold the norm gains and rotate the model, which leaves its function unchanged.

r1 turns the residual stream, and r2 each head's values. r4 is a block Hadamard on the MLP's hidden layer, and the
only one that is applied at run time.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from roleq_cli.checkpoint.anatomy import Half
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.rotation_learning import learn_stream_rotation, learn_value_rotations
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import counter
from roleq_cli.ternary.hadamard import hadamard


def _rotate_values(job: Job, half: Half, tensors: Tensors) -> None:
    config, (branch,) = job.network.config, half.branches
    heads, (width, attended) = config.num_attention_heads, branch.writer.shape
    value_heads, size = getattr(config, "num_key_value_heads", None) or heads, attended // heads
    reader, rows = branch.readers[-1].path, slice(-value_heads * size, None)  # V is last, also in a fused matrix
    values = tensors[reader][rows].reshape(value_heads, size, 1, width)
    outputs = tensors[branch.writer.path].reshape(width, value_heads, -1, size).permute(1, 3, 2, 0)
    units = torch.cat([part / part.norm().clamp_min(1e-30) * part.numel() ** 0.5 for part in (values, outputs)], dim=2)
    turn = learn_value_rotations(units, job.recipe.rotation_steps // 2, job.generator(half.module)).mT
    written = turn @ outputs.flatten(2)
    if branch.writer in job.plan.row_scales_only:  # V's row scales stand in for the column scales that it lacks
        sizes = written.norm(dim=2, keepdim=True)
        sizes = (sizes / sizes.mean()).nan_to_num(1.0).clamp_min(1e-2)
        turn, written = turn * sizes, written / sizes
    tensors[reader][rows] = (turn @ values.flatten(2)).reshape(-1, width)
    tensors[branch.writer.path] = written.view(outputs.shape).permute(3, 0, 2, 1).reshape(width, -1)
    if (bias := tensors.get(f"{reader}.bias")) is not None:
        bias[rows] = (turn @ bias[rows].reshape(value_heads, size, 1)).flatten()


def _read_small(job: Job, wanted: Callable[[str], bool]) -> Tensors:
    original, device = job.original, job.network.arithmetic.device
    return {path: original.read(tensor.name).to(device) for path, tensor in original.small.items() if wanted(path)}


def _rotate_half(job: Job, half: Half, stream: tuple[Tensor, Tensor] | None) -> Tensors:
    """The half's matrices, and those of its small parameters that can change."""
    device, offset = job.network.arithmetic.device, job.original.anatomy.architecture.gain_offset
    tensors = _read_small(job, lambda path: path.startswith((f"{half.module}.", f"{half.norm}.")))
    tensors |= {site.path: job.original.matrix(site).to(device) for site in half.sites}
    if stream:
        rotation, inverse = stream
        folded = job.original.gain(half.norm).to(device)[:, None] * rotation
        tensors[f"{half.norm}.weight"].fill_(1 - offset)
        for path in tensors.keys() & job.plan.stream_readers(half):
            tensors[path] = tensors[path] @ folded
        for path in tensors.keys() & job.plan.stream_writers(half):
            tensors[path] = inverse @ tensors[path]
    if half.is_attention and job.plan.rotates:
        _rotate_values(job, half, tensors)
    for site in half.sites:
        block = job.plan.hadamard.get(site, 0)
        tensors[site.path] = (hadamard(tensors[site.path], block) if block else tensors[site.path]).to(
            job.original.working_dtype
        )
    return tensors


def _rotate_ends(job: Job, stream: tuple[Tensor, Tensor] | None) -> Tensors:
    original, anatomy, final_norm = job.original, job.original.anatomy, job.original.anatomy.final_norm
    tensors = {name: original.read(name) for name in original.anatomy.ends}
    if stream:
        rotation, inverse = (matrix.cpu() for matrix in stream)
        tensors[anatomy.embedding] = tensors[anatomy.embedding] @ inverse.T
        if not original.anatomy.is_tied:
            tensors[anatomy.head] = tensors[anatomy.head] @ (job.original.gain(final_norm)[:, None] * rotation)
    tensors = {name: tensor.to(original.working_dtype) for name, tensor in tensors.items()}
    if stream and not original.anatomy.is_tied:
        tensors[f"{final_norm}.weight"] = torch.full((anatomy.width,), 1.0 - anatomy.architecture.gain_offset)
    return tensors


def rotate(job: Job) -> Teacher:
    """Write the rotated model to the work folder, and set the network up to run it."""
    work, network, halves, stream = job.work, job.network, job.original.anatomy.halves, None
    if job.plan.rotates_stream:
        rotation = work.once("r1", lambda: learn_stream_rotation(job))["rotation"].to(network.arithmetic.device)
        stream = (rotation, torch.linalg.inv(rotation.double()).float())  # as stored, it is not quite orthogonal
    small, advance = _read_small(job, lambda path: True), counter(job.progress, "rotating", len(halves) + 1)
    parts = {half.module: partial(_rotate_half, job, half, stream) for half in halves}
    parts = {
        f"rotated.{name}": compute for name, compute in (parts | {"ends": partial(_rotate_ends, job, stream)}).items()
    }
    work.share_out(parts, advance)
    for tensors in map(work.load, parts):
        small |= {path: tensors[path].clone() for path in tensors.keys() & small.keys()}
    network.load_small(small, stream[0] if stream and job.plan.stores_rotation else None)
    for site, block in job.plan.hadamard.items():
        network.slots[site].hadamard = block
    teacher = Teacher(job)
    network.load_ends(*teacher.ends())
    return teacher
