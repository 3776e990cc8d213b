"""A model's config and tokenizer as transformers' own classes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from transformers import CONFIG_MAPPING, AutoTokenizer
lazy from transformers.utils import logging

from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, library_errors


def _special_float(value: dict[str, Any]) -> Any:
    """transformers saves infinities and NaN as objects."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def model_config(source: Checkpoint) -> Any:
    """The config as transformers' own class for it. A model's remote code is never run."""
    if source.model_type not in CONFIG_MAPPING:
        raise RoleqError(f"{source.label}: is not a model folder of a type that transformers has built in.")
    settings = {k: v for k, v in (source.config or {}).items() if k not in ("quantization_config", "auto_map")}
    with library_errors(f"{source.label}: its config is not valid"):
        settings = json.loads(json.dumps(settings), object_hook=_special_float)
        if source.model_type == "mistral" and "layer_types" in settings:  # as AutoConfig has it
            settings["model_type"] = "ministral"
        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def load_tokenizer(source: Checkpoint) -> Any:
    """The model's tokenizer, or None if it has no tokenizer files."""
    if not any((source.path / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    with library_errors(f"{source.label}: its tokenizer does not load"):
        return AutoTokenizer.from_pretrained(source.path, trust_remote_code=False, model_max_length=1 << 60)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its own progress bars and reports, since we check what they would say."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
