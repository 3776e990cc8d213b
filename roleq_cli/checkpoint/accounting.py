"""`account`: where every byte of a checkpoint goes."""

from pathlib import Path

from roleq_cli.checkpoint.accounts import Account
from roleq_cli.checkpoint.model_folder import CONFIG, INDEX, WEIGHTS
from roleq_cli.checkpoint.packed_file import claims_to_be_packed
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.errors import RoleqError, os_errors
lazy from roleq_cli.checkpoint.gguf_file import gguf_account


def is_gguf(path: Source) -> bool:
    return Path(path).suffix.lower() == ".gguf" and not Path(path).is_dir()


def account(source: Source) -> Account:
    """Account for a file, a model folder or a model id, packed or not, from its headers alone."""
    if is_gguf(source):
        return gguf_account(Path(source))
    return account_of(open_source(source, download=False))


def account_of(checkpoint: Checkpoint) -> Account:
    header_bytes = sum(file.header_bytes for file in checkpoint.files)
    if not checkpoint.is_packed:
        return Account(checkpoint.label, False, (), tuple(checkpoint.tensors.values()), 0, header_bytes)
    packed = checkpoint.packed
    rotation_bytes = packed.rotation_tensor.size if packed.rotation_tensor else 0
    kept = tuple(packed.kept.values())
    return Account(checkpoint.label, True, packed.contents.matrices, kept, rotation_bytes, header_bytes)


def is_model_folder(path: Path) -> bool:
    return any((path / name).exists() for name in (CONFIG, INDEX, WEIGHTS))


def find_packed(folder: Path) -> list[Path]:
    """The packed files and packed models in a folder."""
    with os_errors(folder):
        found = [
            path
            for path in sorted(folder.iterdir())
            if claims_to_be_packed(path if path.suffix == ".safetensors" else path / WEIGHTS)
        ]
    if not found:
        raise RoleqError(f"{folder.absolute()}: holds no packed file or model; name one to account for it.")
    return found
