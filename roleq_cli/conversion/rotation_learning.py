"""Learning r1 and r2 without data, by making the fourth powers of the normalised units small.

Even magnitudes suit ternary codes.
"""

from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import normalize

from roleq_cli.conversion.job import Job
from roleq_cli.conversion.orthogonal import descend, random_orthogonal
from roleq_cli.conversion.work import Tensors
from roleq_cli.progress import counter
from roleq_cli.ternary.roles import Role

POOL_WEIGHTS = 1 << 28  # r1 learns from at most so many
STEP_UNITS = 16384
_STREAM_ANGLE = 0.1
_VALUE_ANGLE = 0.3


def _unit_pool(job: Job, generator: torch.Generator) -> Tensor:
    """A shuffled sample of the normalised vectors that read or write the stream."""
    anatomy, pool = job.original.anatomy, []
    share = POOL_WEIGHTS / anatomy.block_weights
    for half in anatomy.halves:
        for site in half.sites:
            matrix, reads = job.original.matrix(site), site.role is Role.READER
            units = matrix if reads else matrix.T
            units = units[torch.rand(len(units), generator=generator) < share]
            pool.append(normalize(units * job.original.gain(half.norm) if reads else units, dim=1).bfloat16())
    units = torch.cat(pool)
    return units[torch.randperm(len(units), generator=generator)]


def learn_stream_rotation(job: Job) -> Tensors:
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


def learn_value_rotations(units: Tensor, steps: int, generator: torch.Generator) -> Tensor:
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
