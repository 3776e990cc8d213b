"""`export`: from a packed model to a GGUF file."""

import math
import shlex
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from roleq_cli.checkpoint.accounts import Account
from roleq_cli.checkpoint.anatomy import architecture_of
from roleq_cli.checkpoint.destinations import check_room, output_path
from roleq_cli.checkpoint.gguf_file import WEIGHTS_KEY, gguf_account
from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.checkpoint.staging import staged
from roleq_cli.errors import RoleqError, about
from roleq_cli.gguf_export.blueprint import blueprint_of
from roleq_cli.gguf_export.entries import Entries, Entry
from roleq_cli.gguf_export.folding import NotExportableError
from roleq_cli.gguf_export.ternary_types import TernaryType
from roleq_cli.progress import Note, Progress, counter, silent
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.ternary.kernels.compiling import announcing_compilation
from roleq_cli.ternary.workers import Workers


@dataclass(frozen=True)
class Export:
    """What `export` wrote. `padding_bytes` is what widths that are no multiples of 256 cost."""

    source: str
    output: Path
    type: TernaryType
    padding_bytes: int
    account: Account


def _advice(original: str) -> str:
    return f"`roleq convert {shlex.quote(original)} --target gguf` makes a model that can be exported."


def _write(path: Path, entries: Entries, tensors: list[Entry], workers: Workers, progress: Progress) -> None:
    """Without a name for the model, since llama.cpp changes its tokenizer for some, such as any with "phi3"."""
    with closing(GGUFWriter(path, entries.blueprint.family.name)) as writer:
        writer.add_file_type(LlamaFileType[f"MOSTLY_{entries.kind.name}"])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        writer.add_string(WEIGHTS_KEY, " ".join(str(tensor.weights) for tensor in tensors))
        entries.blueprint.write(writer)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        advance = counter(progress, "exporting", sum(tensor.size for tensor in tensors))
        for data in workers.in_order(lambda tensor: tensor.data(), tensors):
            writer.write_tensor_data(data)
            advance(data.nbytes)


def write_gguf(
    source: Checkpoint, path: Path, output: Path, kind: TernaryType, threads: int | None, progress: Progress
) -> Export:
    """Write to `path` what will be moved to `output`."""
    model = PackedModel(source)
    entries = Entries(model, blueprint_of(source, model.anatomy), GGMLQuantizationType[kind.name])
    with Workers(threads) as workers, announcing_compilation(progress):
        check_data(source.packed, workers)
        with about(f"{source.label}:"):
            try:
                tensors = list(entries)
            except NotExportableError as error:
                raise RoleqError(f"{error}, which llama.cpp cannot hold; {_advice('ORIGINAL')}") from None
        check_room(output, sum(tensor.size for tensor in tensors))
        if (context := entries.blueprint.context) < (source.config or {})["max_position_embeddings"]:
            progress(Note(f"llama.cpp lacks this model's sliding window, so its context ends at {context:,} tokens."))
        _write(path, entries, tensors, workers, progress)
    padding = sum(round(tensor.size * (1 - tensor.weights / math.prod(tensor.shape))) for tensor in tensors)
    return Export(source.label, output, kind, padding, replace(gguf_account(path), path=str(output)))


def export(
    model: Source,
    output: Source | None = None,
    *,
    type: TernaryType | str = TernaryType.TQ2_0,
    force: bool = False,
    threads: int | None = None,
    progress: Progress = silent,
) -> Export:
    """Write a model from `convert(..., target="gguf")` for llama.cpp, with its trits unchanged."""
    kind, source = TernaryType.parse(type), open_source(model, download=False)
    architecture_of(source)  # refuses a lone file
    if not source.is_packed:
        raise RoleqError(f"{source.label}: is not packed; {_advice(source.label)}")
    source = open_source(model)
    target = output_path(source, output, "gguf", writes_file=True)
    with staged(target, source.inputs, folder=False, force=force) as stage:
        return write_gguf(source, stage.path, target, kind, threads, progress)
