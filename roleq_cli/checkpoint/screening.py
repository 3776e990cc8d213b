"""Refusing checkpoints whose numbers are not plain weights."""

import re

from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError

_TELLTALES = (
    (r"(^|\.)g_idx$", "GPTQ"),
    (r"(^|\.)(qweight|qzeros)$", "AWQ or GPTQ"),
    (r"quant_state\.bitsandbytes|(^|\.)(SCB|absmax)$", "bitsandbytes"),
    (r"(^|\.)weight_packed$", "compressed-tensors"),
)
_SCALES = r"[._](scales?|scale_inv|scale_weight)$"


def refuse_quantized(source: Checkpoint) -> None:
    advice = "start from the unquantized model"
    if source.is_packed:
        raise RoleqError(f"{source.label}: is already packed by roleq; {advice}.")
    if settings := (source.config or {}).get("quantization_config"):
        method = settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings
        raise RoleqError(f"{source.label}: is already quantized with {method!r}, says its config; {advice}.")
    for pattern, method in _TELLTALES:
        for name in filter(re.compile(pattern).search, source.tensors):
            raise RoleqError(f"{source.tensors[name].label} shows that this is a {method} checkpoint; {advice}.")
    narrow = [tensor for tensor in source.tensors.values() if tensor.dtype.startswith(("F8", "F6", "F4"))]
    owners = {tensor.name.removesuffix("weight").rstrip("."): tensor for tensor in narrow}
    for name in source.tensors if narrow else ():
        owner = re.sub(_SCALES, "", f".{name}").removesuffix("weight").strip("._")
        if re.search(_SCALES, f".{name}") and owner in owners and owners[owner].name != name:
            raise RoleqError(f"{owners[owner].label} is an 8-bit float with its own scales in {name!r}; {advice}.")
