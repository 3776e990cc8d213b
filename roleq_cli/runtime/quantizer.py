"""The quantizer through which transformers loads a packed folder. Importing this module registers it."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from roleq_cli.checkpoint.anatomy import Site
from roleq_cli.checkpoint.dense_reader import float_values
from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.model_folder import QUANT_METHOD
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.errors import RoleqError, about
from roleq_cli.runtime.modules import RotatedNorm
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.runtime.packed_modules import PackedEmbedding, PackedLinear, Workshop
from roleq_cli.runtime.skeleton import check_matrices, separate_experts
from roleq_cli.runtime.storing import build_stores
from roleq_cli.ternary.workers import Workers


@register_quantization_config(QUANT_METHOD)
class RoleqConfig(QuantizationConfigMixin):
    """The file describes itself, so the config only names the method."""

    def __init__(self, **settings: Any) -> None:
        self.quant_method = QUANT_METHOD


def _swap_modules(model: Any, packed: PackedModel, workers: Workers) -> None:
    anatomy = packed.anatomy
    sites = [site for site in anatomy.sites if packed.description(site)]
    ends = [name for name in anatomy.ends if packed.description(name)]
    places: list[Site | str] = [*sites, *ends]
    stores = dict(zip(places, build_stores([[packed.entry(place)] for place in places], workers), strict=True))
    if any(site in stores for half in anatomy.halves if half.is_mixture for site in half.sites):
        separate_experts(model, anatomy)
    workshop = Workshop([stores[site] for site in sites]) if sites else None
    if workshop:
        model.base_model.register_forward_pre_hook(workshop.note_openings, with_kwargs=True)
    for site in sites:
        assert workshop is not None
        model.set_submodule(
            site.path, PackedLinear(stores[site], workshop, getattr(model.get_submodule(site.path), "bias", None))
        )
    for half in anatomy.halves:
        model.get_submodule(half.module)._is_hf_initialized = True  # or GPT-2's would look for a weight to set
    if store := stores.get(anatomy.embedding):
        factor = float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))
        model.set_submodule(anatomy.path(anatomy.architecture.embedding), PackedEmbedding(store, factor))
        # They are tied by their store, and have no parameters that transformers could tie.
        model._tied_weights_keys, model.all_tied_weights_keys = {}, {}
    if store := stores.get(anatomy.head):
        model.lm_head = PackedLinear(store, Workshop([store]))


@register_quantizer(QUANT_METHOD)
class RoleqQuantizer(HfQuantizer):
    """We read the packed matrices, after checking them; transformers reads the kept tensors."""

    requires_calibration = True  # nothing is quantized while loading

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **options: Any) -> Any:
        source = open_source(Path(checkpoint_files[0]).parent)
        self._packed = packed = PackedModel(source)
        anatomy, file = packed.anatomy, source.packed
        with Workers(torch.get_num_threads()) as workers:
            check_data(file, workers)
            with about(f"{source.label}:"):
                if model.get_output_embeddings() is None:
                    raise RoleqError("loads only as a causal language model; `roleq unpack` gives an ordinary one.")
                if reason := packed.why_not_runnable():
                    raise RoleqError(f"{reason}; `roleq unpack` gives an ordinary model.")
                check_matrices(model, anatomy)
                _swap_modules(model, packed, workers)
                for path, _ in model.named_parameters():  # transformers would fill a missing one at random
                    if path not in model.all_tied_weights_keys and ".experts." not in path:
                        anatomy.require(path)
        # Each key is held against each pattern, so all blocks share theirs.
        names = (re.sub(r"\d+", r"\\d+", re.escape(matrix.name)) for matrix in file.contents.matrices)
        ours = [re.escape(file.contents.separator), r"\.experts\.", *(f"{name}$" for name in names)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        return model

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        anatomy = self._packed.anatomy
        if tensor := self._packed.source.packed.rotation_tensor:
            norm: nn.Module = model.get_submodule(anatomy.final_norm)
            model.set_submodule(
                anatomy.final_norm,
                RotatedNorm(norm, torch.from_numpy(float_values(tensor)).to(next(norm.parameters()))),
            )
        return model.requires_grad_(False)

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
