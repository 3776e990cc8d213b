"""Any causal language model as a float32 transformers model: with its weights packed, or dense."""

from typing import Any

import numpy as np
import torch
lazy from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from roleq_cli.checkpoint.dense_reader import DenseReader
from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.screening import refuse_quantized
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.tensors import FLOAT_NAMES
from roleq_cli.errors import RoleqError, about, library_errors
from roleq_cli.runtime.kernels.cpu import HAS_AVX2
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.runtime.stock_parts import model_config, quiet_transformers
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.workers import Workers
lazy from roleq_cli.runtime.quantizer import RoleqConfig

_LEAST_WORTH_PACKING = 20_000_000  # weights


def _float_tensors(source: Checkpoint) -> dict[str, torch.Tensor]:
    with Workers(torch.get_num_threads()) as workers:
        if source.is_packed:
            check_data(source.packed, workers)
            reader = DenseReader(source.packed, FloatType.FLOAT32, workers)
            parts = [(spec, reader.chunks(name)) for name, spec in reader.specs.items()]
        else:
            refuse_quantized(source)
            parts = [(tensor, tensor.chunks()) for tensor in source.tensors.values()]
        tensors = {}
        for spec, chunks in parts:
            if spec.dtype in FLOAT_NAMES and spec.elements:
                data = torch.from_numpy(np.concatenate([chunk.ravel().view(np.uint8) for chunk in chunks]))
                tensors[spec.name] = data.view(getattr(torch, FLOAT_NAMES[spec.dtype])).reshape(spec.shape).float()
    return tensors


def load_dense(source: Checkpoint, device: torch.device) -> Any:
    """Refuses a model that would run with any weights left random."""
    config = model_config(source)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise RoleqError(f"{source.label}: a {source.model_type!r} is not a causal language model.")
    with library_errors(f"{source.label}: transformers cannot load it"), quiet_transformers():
        model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=_float_tensors(source), dtype=torch.float32, output_loading_info=True
        )
    if report["missing_keys"]:
        raise RoleqError(
            f"{source.label}: has no tensor {min(report['missing_keys'])!r}, which its architecture needs."
        )
    return model.to(device).eval()


def can_stay_packed(source: Checkpoint, device: torch.device) -> bool:
    if not (source.is_packed and source.architecture and device.type == "cpu"):
        return False
    with about(f"{source.label}:"):
        return not PackedModel(source).why_not_runnable()


def is_faster_packed(source: Checkpoint, device: torch.device) -> bool:
    """For many tokens at once. Without vector kernels, or for a tiny model, float32 products win."""
    large = (
        source.is_packed and sum(m.layout.bits.weights for m in source.packed.contents.matrices) >= _LEAST_WORTH_PACKING
    )
    return large and HAS_AVX2 and can_stay_packed(source, device)


def load_packed(source: Checkpoint) -> Any:
    config = model_config(source)
    config.quantization_config = RoleqConfig().to_dict()
    with library_errors(f"{source.label}: transformers cannot load it"), quiet_transformers():
        return AutoModelForCausalLM.from_pretrained(
            source.path, config=config, dtype=torch.float32, trust_remote_code=False
        )
