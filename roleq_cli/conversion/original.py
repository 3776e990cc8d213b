"""The model that is to be converted: what it consists of, and reading its weights."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from roleq_cli.checkpoint import tensors
from roleq_cli.checkpoint.anatomy import Anatomy, Site, architecture_of
from roleq_cli.checkpoint.screening import refuse_quantized
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.ties import HEAD, stored_twice, ties_embeddings
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.errors import RoleqError, about, library_errors
from roleq_cli.progress import Progress
from roleq_cli.runtime.stock_parts import model_config

# Older checkpoints hold masks and frequencies that transformers now computes.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class Original:
    """`small` maps the path of each parameter that is not quantized to its tensor."""

    source: Checkpoint
    anatomy: Anatomy
    ties: dict[str, str]
    small: dict[str, tensors.Tensor]
    buffers: tuple[tensors.Tensor, ...]

    @property
    def working_dtype(self) -> torch.dtype:
        """That of the rotated copy, which is no larger than the source."""
        wide = tensors.DTYPE_BITS[self.source.tensors[self.anatomy.sites[0].name].dtype] > 16
        return torch.float32 if wide else torch.bfloat16

    def check_values(self) -> None:
        """Refuse a NaN or an infinity now, and not after hours of work."""
        others = (*self.anatomy.ends, *(tensor.name for tensor in self.small.values()))
        for name, member in [*((name, 0) for name in others), *((s.name, s.member) for s in self.anatomy.sites)]:
            with about(self.source.tensors[name].label):
                self.source.tensors[name].weights(member or 0).refuse_non_finite()

    def read(self, name: str, member: int | None = None) -> Tensor:
        """A float32 copy of a vector or matrix."""
        tensor = self.source.tensors[name]
        weights = tensor.weights(member or 0)
        values = torch.empty(weights.shape)
        for rows in weights.bands():
            values.numpy()[rows] = weights.values(rows)
        return values.reshape(tensor.shape[-2:])

    def gain(self, norm: str) -> Tensor:
        return self.read(self.small[f"{norm}.weight"].name) + self.anatomy.architecture.gain_offset

    def matrix(self, site: Site) -> Tensor:
        """As `[out, in]`."""
        values = self.read(site.name, site.member)
        return values.T if self.anatomy.architecture.transposed else values


def examine(source: Checkpoint, arithmetic: Arithmetic, progress: Progress) -> tuple[Original, Network]:
    """From headers alone. Refuses a model unless every tensor and every parameter is accounted for."""
    refuse_quantized(source)
    architecture, config, ties = architecture_of(source), model_config(source), stored_twice(source, progress)
    anatomy = Anatomy(architecture, {name: t.shape for name, t in source.tensors.items() if name not in ties})
    with library_errors(f"{source.label}: transformers cannot build it"), about(f"{source.label}:"):
        if not ties_embeddings(source):
            anatomy.require(HEAD)
            anatomy.require(anatomy.path(f"{architecture.embedding}.weight"))
        network = Network(anatomy, config, arithmetic)
        small = {path: source.tensors[anatomy.require(path)] for path in network.small}
    for path, tensor in small.items():
        if tensor.shape != (wanted := tuple(network.small[path].shape)):
            raise RoleqError(f"{tensor.label} has the shape {list(tensor.shape)}, and the config says {list(wanted)}.")
    used = {*anatomy.ends, *(site.name for site in anatomy.sites), *(tensor.name for tensor in small.values())}
    buffers = []
    for tensor in map(source.tensors.__getitem__, anatomy.shapes):
        if tensor.name in used and tensor.dtype not in tensors.FLOAT_NAMES:
            raise RoleqError(f"{tensor.label} has the type {tensor.dtype}, which is not floating-point.")
        if tensor.name not in used:
            if not _BUFFERS.fullmatch(tensor.name):
                raise RoleqError(
                    f"{tensor.label} is no part of a {source.model_type} language model as roleq knows it."
                )
            buffers.append(tensor)
    return Original(source, anatomy, ties, small, tuple(buffers)), network
