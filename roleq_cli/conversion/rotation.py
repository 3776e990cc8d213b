"""Stage 1: fold the norm gains and rotate the model, which leaves its function unchanged.

r1 turns the residual stream, and r2 each head's values. Both are learned without data, by making the
fourth powers of the normalised units small, since even magnitudes suit ternary codes. r4 is a block
Hadamard on the MLP's hidden layer, and the only one that is applied at run time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import normalize

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.orthogonal import descend, random_orthogonal
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import counter
from roleq_cli.ternary.hadamard import hadamard
from roleq_cli.ternary.roles import Role

POOL_WEIGHTS = 1 << 28  # r1 learns from at most so many
STEP_UNITS = 16384
_STREAM_ANGLE = 0.1
_VALUE_ANGLE = 0.3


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


def _gain(job: Job, norm: str) -> Tensor:
    original = job.original
    return original.read(original.small[f"{norm}.weight"].name) + original.anatomy.architecture.gain_offset


def _unit_pool(job: Job, generator: torch.Generator) -> Tensor:
    """A shuffled sample of the normalised vectors that read or write the stream."""
    anatomy, pool = job.original.anatomy, []
    share = POOL_WEIGHTS / sum(site.shape[0] * site.shape[1] for site in anatomy.sites)
    for half in anatomy.halves:
        for site in half.sites:
            matrix, reads = job.original.matrix(site), site.role is Role.READER
            units = matrix if reads else matrix.T
            units = units[torch.rand(len(units), generator=generator) < share]
            pool.append(normalize(units * _gain(job, half.norm) if reads else units, dim=1).bfloat16())
    units = torch.cat(pool)
    return units[torch.randperm(len(units), generator=generator)]


def _learn_stream_rotation(job: Job) -> Tensors:
    generator, arithmetic, steps = job.generator("r1"), job.network.arithmetic, count()
    batches = _unit_pool(job, generator).split(STEP_UNITS)
    advance = counter(job.progress, "learning the rotation", job.recipe.rotation_steps)

    def gradient_of(rotation: Tensor) -> Tensor:
        rotated = arithmetic.product(batches[next(steps) % len(batches)].to(arithmetic.device), rotation)
        advance(1)
        return arithmetic.product(rotated.T, rotated**3)

    width = job.original.anatomy.width
    start = random_orthogonal(width, width, generator=generator).to(arithmetic.device)
    rotation = descend(start, gradient_of, job.recipe.rotation_steps, _STREAM_ANGLE)
    return {"rotation": rotation.half().float() if job.plan.stores_rotation else rotation}


def _learn_value_rotations(units: Tensor, steps: int, generator: torch.Generator) -> Tensor:
    """`units` is [heads, head size, parts, width]: the rows of V and the columns of the output that r2 mixes."""
    heads, size = units.shape[:2]

    def gradient_of(rotations: Tensor) -> Tensor:
        mixed = (rotations.mT @ units.flatten(2)).view_as(units)
        squares = mixed * mixed
        energies = squares.sum(-1, keepdim=True).clamp_min(1e-12)
        fourths = squares.norm(dim=-1, keepdim=True) ** 2
        slopes = squares.sub_(fourths / energies).mul_(mixed).div_(energies**2)  # of Σ w⁴ / ‖w‖⁴
        return mixed.flatten(2) @ slopes.flatten(2).mT

    start = random_orthogonal(heads, size, size, generator=generator).to(units.device)
    return descend(start, gradient_of, steps, _VALUE_ANGLE)


def _rotate_values(job: Job, half: Half, tensors: Tensors) -> None:
    config, (branch,) = job.network.config, half.branches
    heads, (width, attended) = config.num_attention_heads, branch.writer.shape
    value_heads, size = getattr(config, "num_key_value_heads", None) or heads, attended // heads
    reader, rows = branch.readers[-1].path, slice(-value_heads * size, None)  # V is last, also in a fused matrix
    values = tensors[reader][rows].reshape(value_heads, size, 1, width)
    outputs = tensors[branch.writer.path].reshape(width, value_heads, -1, size).permute(1, 3, 2, 0)
    units = torch.cat([part / part.norm().clamp_min(1e-30) * part.numel() ** 0.5 for part in (values, outputs)], dim=2)
    turn = _learn_value_rotations(units, job.recipe.rotation_steps // 2, job.generator(half.module)).mT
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
        folded = _gain(job, half.norm).to(device)[:, None] * rotation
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
    original, anatomy, final_norm = job.original, job.original.anatomy, job.network.final_norm
    tensors = {name: original.read(name) for name in original.anatomy.ends}
    if stream:
        rotation, inverse = (matrix.cpu() for matrix in stream)
        tensors[anatomy.embedding] = tensors[anatomy.embedding] @ inverse.T
        if not original.is_tied:
            tensors[anatomy.head] = tensors[anatomy.head] @ (_gain(job, final_norm)[:, None] * rotation)
    tensors = {name: tensor.to(original.working_dtype) for name, tensor in tensors.items()}
    if stream and not original.is_tied:
        tensors[f"{final_norm}.weight"] = torch.full((anatomy.width,), 1.0 - anatomy.architecture.gain_offset)
    return tensors


def rotate(job: Job) -> Teacher:
    """Write the rotated model to the work folder, and set the network up to run it."""
    work, network, halves, stream = job.work, job.network, job.original.anatomy.halves, None
    if job.plan.rotates_stream:
        rotation = work.once("r1", lambda: _learn_stream_rotation(job))["rotation"].to(network.arithmetic.device)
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
