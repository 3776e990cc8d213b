"""A transformers model without weights, made ready for other modules to hold its matrices."""

from typing import Any

from torch import Tensor, nn
lazy from transformers import AutoModelForCausalLM

from roleq_cli.checkpoint.anatomy import Anatomy
from roleq_cli.errors import RoleqError
from roleq_cli.runtime.modules import Expert, Experts


def empty_model(config: Any) -> Any:
    """Parameters are on the meta device; buffers, such as RoPE's frequencies, are real."""

    def to_meta(module: nn.Module, name: str, parameter: Tensor | None) -> nn.Parameter | None:
        return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return AutoModelForCausalLM.from_config(config, dtype="float32", trust_remote_code=False).eval()


def check_matrices(model: nn.Module, anatomy: Anatomy) -> None:
    """Refuse matrices that are not those which the config describes."""
    blocks = len(list(model.get_submodule(anatomy.path(anatomy.architecture.blocks)).children()))
    if 2 * blocks != len(anatomy.halves):
        raise RoleqError(f"holds {len(anatomy.halves) // 2} blocks, and its config says {blocks}.")
    embedding = model.get_parameter(anatomy.path(f"{anatomy.architecture.embedding}.weight"))
    wanted: dict[str, tuple[int, ...]] = dict.fromkeys(anatomy.ends, embedding.shape)
    for half in anatomy.halves:
        if not half.is_mixture:
            wanted |= {site.name: model.get_parameter(f"{site.path}.weight").shape for site in half.sites}
            continue
        experts, width, hidden = model.get_parameter(f"{half.module}.experts.down_proj").shape
        if experts != len(half.branches):
            raise RoleqError(f"holds {len(half.branches)} experts in {half.module!r}, and its config says {experts}.")
        for branch in half.branches:
            stack = () if branch.writer.member is None else (experts,)
            wanted |= {site.name: (*stack, 2 * hidden // len(branch.readers), width) for site in branch.readers}
            wanted[branch.writer.name] = (*stack, width, hidden)
    for name, shape in wanted.items():
        if tuple(shape) != anatomy.shapes[name]:
            raise RoleqError(f"{name!r} has the shape {list(anatomy.shapes[name])}, and its config says {list(shape)}.")


def separate_experts(model: nn.Module, anatomy: Anatomy) -> None:
    """Give every expert's matrices the module paths that the anatomy names."""
    for half in anatomy.halves:
        if half.is_mixture:
            activation: Any = model.get_submodule(f"{half.module}.experts").act_fn
            experts = Experts(Expert(len(branch.readers), activation) for branch in half.branches)
            model.set_submodule(f"{half.module}.experts", experts)
