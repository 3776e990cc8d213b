"""`unpack`: from a packed file or model back to dense tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint.dense_reader import DenseReader
from roleq_cli.checkpoint.destinations import check_room, output_path
from roleq_cli.checkpoint.headers import raw_header
from roleq_cli.checkpoint.integrity import check_data
from roleq_cli.checkpoint.model_folder import WEIGHTS, copy_companions
from roleq_cli.checkpoint.sources import Source, open_source
from roleq_cli.checkpoint.staging import staged
from roleq_cli.checkpoint.tensor_writer import TensorWriter
from roleq_cli.progress import Progress, counter, silent
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.kernels.compiling import announcing_compilation
from roleq_cli.ternary.workers import Workers


@dataclass(frozen=True)
class Unpacking:
    """What `unpack` wrote."""

    source: str
    output: Path
    tensors: int
    file_bytes: int


def dense_config(config: dict[str, Any], float_type: FloatType | None) -> dict[str, Any]:
    """The config of the ordinary model. transformers loads a model in the type that it names."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return config | dict.fromkeys(keys, float_type.value) if float_type else config


def unpack(
    packed: Source,
    output: Source | None = None,
    *,
    dtype: FloatType | str | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress = silent,
) -> Unpacking:
    """Write dense tensors with the source's names, shapes, types and metadata; matrices in `dtype` if given."""
    source, float_type = open_source(packed), FloatType.parse_or_none(dtype)
    with Workers(threads) as workers, announcing_compilation(progress):
        reader = DenseReader(source.packed, float_type, workers)
        target = output_path(source, output, "unpacked")
        specs = reader.specs.values()
        header, data_bytes = (raw_header(specs, source.packed.contents.source_metadata), sum(s.size for s in specs))
        with staged(target, source.inputs, folder=source.is_folder, force=force) as stage:
            check_data(source.packed, workers)
            check_room(target, len(header) + data_bytes)
            advance = counter(progress, "unpacking", data_bytes)
            with TensorWriter(stage.path / WEIGHTS if source.is_folder else stage.path, specs, len(header)) as writer:
                for name in reader.specs:
                    for chunk in reader.chunks(name):
                        writer.append(name, chunk)
                        advance(chunk.nbytes)
                writer.finish(header)
            if source.is_folder:
                copy_companions(source.path, stage.path, source.config and dense_config(source.config, float_type))
    return Unpacking(source.label, target, len(specs), len(header) + data_bytes)
