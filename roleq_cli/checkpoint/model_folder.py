"""The files of a model folder: which hold its weights, and which go along with them."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint.json_text import is_text_map, parse_object
from roleq_cli.errors import BadFileError, RoleqError, about

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
QUANT_METHOD = "roleq"
MAX_JSON_BYTES = 100_000_000

NEEDED_TO_RUN = (
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "normalizer.json",
    "spiece.model",
    "sentencepiece*.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
COMPANIONS = (*NEEDED_TO_RUN, "README*", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")


def read_json(path: Path) -> dict[str, Any]:
    with about(f"{path}:"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise BadFileError(f"is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        return parse_object(path.read_bytes(), "its text")


def read_index(folder: Path) -> tuple[Path, dict[str, str]] | None:
    """The shard index, if there is one, and the shard that it gives for each tensor."""
    found = [folder / INDEX] if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors.index.json"))
    if not found:
        return None
    if len(found) > 1:
        raise RoleqError(f"{folder}: holds several shard indexes, and none is named {INDEX}.")
    shard_of = read_json(found[0]).get("weight_map")
    if not shard_of or not is_text_map(shard_of):
        raise BadFileError(f"{found[0]}: has no 'weight_map' from tensors to shards.")
    for shard in set(shard_of.values()):
        if Path(shard).anchor or ".." in Path(shard).parts or not shard.isprintable():
            raise BadFileError(f"{found[0]}: names {shard!r}, which lies outside the folder.")
    return found[0], shard_of


def lone_weights(folder: Path) -> Path:
    """The one weights file of a folder without an index."""
    found = [folder / WEIGHTS] if (folder / WEIGHTS).is_symlink() or (folder / WEIGHTS).exists() else []
    found = found or sorted(folder.glob("*.safetensors"))
    if not found:
        raise RoleqError(f"{folder}: holds no safetensors file, and roleq reads no other kind.")
    if len(found) > 1:
        raise RoleqError(f"{folder}: holds {len(found)} safetensors files but no {INDEX}; name the files instead.")
    return found[0]


def companions(folder: Path) -> list[Path]:
    """The config, tokenizer, chat template, generation config, licence and card."""
    return sorted(
        path
        for path in (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
        if path.is_file()
        and path.suffix != ".safetensors"
        and any(fnmatch(path.relative_to(folder).as_posix().lower(), name.lower()) for name in COMPANIONS)
    )


def copy_companions(source: Path, target: Path, config: dict[str, Any] | None) -> None:
    """Copy them, with `config` in place of the source's own."""
    for path in companions(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if config is not None:
        (target / CONFIG).write_bytes(json.dumps(config, indent=2).encode() + b"\n")


def marked_as_packed(config: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if config is None else config | {"quantization_config": {"quant_method": QUANT_METHOD}}
