"""Import this, and transformers' `from_pretrained` loads packed models with their weights still packed."""

from roleq_cli.runtime.quantizer import RoleqConfig, RoleqQuantizer

__all__ = ["RoleqConfig", "RoleqQuantizer"]
