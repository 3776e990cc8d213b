"""Writing the converted model's folder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from roleq_cli.checkpoint.anatomy import Site
from roleq_cli.checkpoint.model_folder import WEIGHTS, copy_companions, marked_as_packed
from roleq_cli.checkpoint.packed_file import PackedHeader, PackedWriter
from roleq_cli.checkpoint.tensors import dense_type
from roleq_cli.conversion.job import Job
from roleq_cli.conversion.layers import Ternary
from roleq_cli.conversion.planes import plane_units
from roleq_cli.conversion.teacher import Teacher
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.keys import keys_of
from roleq_cli.ternary.matrix import TernaryMatrix

_BAND_ROWS = 1024


def round_as_stored(job: Job) -> None:
    """Give the network the very scales and small parameters that the file will hold."""
    network = job.network
    for slot in network.slots.values():
        slot.layer = Ternary(slot.codes().as_stored(), network.arithmetic)
    for path, parameter in network.small.items():
        parameter.copy_(parameter.to(getattr(torch, dense_type(job.original.small[path].dtype))))


def _block_matrices(job: Job) -> dict[Site, TernaryMatrix]:
    matrices = {}
    for site, slot in job.network.slots.items():
        codes = slot.codes()
        matrices[site] = codes.matrix(job.plan.layout(site, plane_units({site: codes.depths})[site]))
    return matrices


def save_model(job: Job, ends: dict[str, TernaryMatrix], folder: Path) -> PackedHeader:
    original, network = job.original, job.network
    matrices: dict[Any, TernaryMatrix] = {**ends, **_block_matrices(job)}
    header = job.plan.header({place: matrix.layout for place, matrix in matrices.items()})
    with PackedWriter(folder / WEIGHTS, header) as writer:
        for place, matrix in matrices.items():
            writer.append_matrix(job.plan.describe(place, matrix.layout), matrix)
        for path, tensor in original.small.items():
            writer.append(tensor.name, keys_of(network.small[path].detach().cpu().numpy(), dense_type(tensor.dtype)))
        for name, values in zip(job.plan.float_ends, Teacher(job).ends(), strict=False):
            for rows in values.split(_BAND_ROWS):
                writer.append(name, keys_of(rows.float().numpy(), dense_type(original.source.tensors[name].dtype)))
        for tensor in original.buffers:
            writer.append(tensor.name, tensor.read())
        if job.plan.stores_rotation:
            rotation: np.ndarray = job.work.load("r1")["rotation"].numpy()
            writer.append(header.contents.rotation_name, keys_of(rotation, FloatType.FLOAT16))
        writer.seal()
    config = (original.source.config or {}) | {"tie_word_embeddings": original.anatomy.is_tied}
    copy_companions(original.source.path, folder, marked_as_packed(config))
    return header
