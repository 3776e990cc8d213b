"""Models on the Hugging Face Hub."""

import errno
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    parse_safetensors_file_metadata,
    snapshot_download,
)
lazy from huggingface_hub.errors import LocalEntryNotFoundError
lazy from huggingface_hub.utils.tqdm import tqdm  # from `utils`, a lazy import can give the module

from roleq_cli.checkpoint.headers import TensorFile
from roleq_cli.checkpoint.model_folder import COMPANIONS, INDEX, NEEDED_TO_RUN
from roleq_cli.checkpoint.tensors import Tensor
from roleq_cli.errors import RoleqError


def could_be_id(text: str) -> bool:
    named = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII) is not None
    return named and not text.endswith((".safetensors", ".gguf"))


def cached_name(path: Path) -> str | None:
    """The model's name, if `path` lies in the Hub's cache."""
    parts = path.absolute().parts
    for folder, inner in itertools.pairwise(parts):
        if folder.startswith("models--") and inner in ("snapshots", "blobs"):
            return folder.split("--")[-1]
    return None


@contextmanager
def _hub_errors(model_id: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise RoleqError(f"{model_id}: is gated; accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        advice = "if it is private, run `hf auth login`"
        raise RoleqError(f"{model_id}: no such file or folder, and no such model on the Hub; {advice}.") from None
    except errors.RemoteEntryNotFoundError:
        raise RoleqError(f"{model_id}: lacks a safetensors file on the Hub, and roleq reads no other kind.") from None
    except Exception as error:  # the client lets its transport's own errors through
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):  # of the cache
            raise
        root = error.__cause__ or error
        cause = next(iter(str(root).strip().splitlines()), type(root).__name__).replace(": None.", ".")
        raise RoleqError(f"{model_id}: no such file or folder, and the Hub did not give it: {cause}") from error


def fetch_companions(model_id: str) -> Path:
    """The model's folder in the cache, with all that we need of it but the weights."""

    class Quiet(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _hub_errors(model_id):
        try:
            return Path(snapshot_download(model_id, allow_patterns=[*COMPANIONS, INDEX], tqdm_class=Quiet))
        except LocalEntryNotFoundError as offline:  # transformers caches a model without its card and licence
            with suppress(LocalEntryNotFoundError):
                return Path(snapshot_download(model_id, allow_patterns=[*NEEDED_TO_RUN, INDEX], local_files_only=True))
            raise offline


def fetch_weights(model_id: str, folder: Path, shards: Iterable[str]) -> None:
    """Download these files into the folder that `fetch_companions` gave, whose name is the commit."""
    for shard in shards:
        if not (folder / shard).exists():
            with _hub_errors(model_id):
                hf_hub_download(model_id, shard, revision=folder.name)


def remote_header(model_id: str, folder: Path, shard: str) -> TensorFile:
    """The header of a file that has not been downloaded. Its tensors cannot be read."""
    with _hub_errors(model_id):
        header = parse_safetensors_file_metadata(model_id, shard, revision=folder.name)
        size = get_hf_file_metadata(hf_hub_url(model_id, shard, revision=folder.name)).size or 0
    start = size - max((info.data_offsets[1] for info in header.tensors.values()), default=0)
    tensors = {
        name: Tensor(name, info.dtype, tuple(info.shape), folder / shard, start + info.data_offsets[0])
        for name, info in header.tensors.items()
    }
    return TensorFile(folder / shard, start, header.metadata or None, tensors)
