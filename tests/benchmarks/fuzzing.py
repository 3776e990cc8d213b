"""Mutated files through each reader of ours, under a memory cap. Every one must give a result or one RoleqError."""

import argparse
import contextlib
import json
import random
import resource
import shutil
import tempfile
import time
from pathlib import Path

import roleq_cli
from roleq_cli.checkpoint.packed_file import _with_header_sum
from roleq_cli.checkpoint.role_rules import declare
from tests.benchmarks.harness import record

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEMORY_CAP = 2 << 30  # beyond what the process holds at the start
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    2**31,
    2**63,
    10**40,
    0.5,
    float("nan"),
    "",
    "\ud800",
    "\0",
    "../x",
    ":",
    [],
    {},
    [[]],
    [0, 0],
    [2**40, 2**40],
]
ODD_TEXTS = [
    b"\0",
    b"\xff",
    b"[" * 3000,
    b'"',
    b"=",
    b"\r",
    b"{a=" * 600,
    b"9" * 5000,
    b"\xff" * 8,
    b"a." * 900,
    b"\xef\xbb\xbf",
]
ROLES = b'[roles]\n"*.up" = "reader"\n"down" = { role = "writer", transposed = true, stack = false }\n'


def mutated_bytes(generator, data, within=None):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(min(within or len(data), len(data)) + 1)
        patch = generator.choice([generator.randbytes(1), b"", generator.choice(ODD_TEXTS)])
        data[at : at + generator.choice([len(patch), 0, generator.randint(1, 9)])] = patch
    return bytes(data)


def mutated_json(generator, value):
    """With one inner value replaced, dropped, nudged or swapped for a neighbour."""
    if not (value and isinstance(value, dict | list)) or generator.random() < 0.05:
        nudges = [value + 1, value - 1, 2 * value] * 5 if type(value) is int else []
        return generator.choice(ODD_VALUES + nudges)
    copy, keys = value.copy(), list(value) if isinstance(value, dict) else range(len(value))
    key, chance = generator.choice(keys), generator.random()
    copy[key] = value[generator.choice(keys)] if chance < 0.1 else mutated_json(generator, value[key])
    if chance > 0.95:
        del copy[key]
    return copy


def with_header(data, change):
    """The checksum is made right again, so that the readers behind it are reached."""
    end = 8 + int.from_bytes(data[:8], "little")
    text = json.dumps(change(json.loads(data[8:end])), separators=(",", ":")).encode()
    return _with_header_sum(len(text).to_bytes(8, "little") + text) + data[end:]


def read_everything(path):
    roleq_cli.account(path).file_bits_per_weight  # noqa: B018
    if roleq_cli.verify(path, threads=1).ok:
        roleq_cli.unpack(path, "unpacked", force=True, threads=1)


def some_packed_file(generator):
    return generator.choice(
        sorted(FIXTURES.glob("quantized*")) + sorted(FIXTURES.glob("*/model.safetensors"))
    ).read_bytes()


def headers(generator):
    data = some_packed_file(generator)
    as_json = with_header(data, lambda header: mutated_json(generator, header))
    Path("file").write_bytes(generator.choice([as_json, mutated_bytes(generator, data, 2000)]))
    read_everything("file")


def descriptions(generator):
    def change(header):
        metadata = header["__metadata__"]
        metadata["roleq.contents"] = json.dumps(mutated_json(generator, json.loads(metadata["roleq.contents"])))
        return header

    Path("file").write_bytes(with_header(some_packed_file(generator), change))
    read_everything("file")


def indexes(generator):
    if not Path("model").exists():
        Path("model").mkdir()
        shutil.copy(FIXTURES / "converted-v1-logits.safetensors", "model/a.safetensors")
    names = [tensor.name for tensor in roleq_cli.account("model/a.safetensors").kept]
    index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(names, "a.safetensors")}
    texts = json.dumps(mutated_json(generator, index)).encode(), mutated_bytes(generator, json.dumps(index).encode())
    Path("model/model.safetensors.index.json").write_bytes(generator.choice(texts))
    roleq_cli.account("model")


def roles(generator):
    Path("roles.toml").write_bytes(mutated_bytes(generator, ROLES))
    for rule in declare(None, Path("roles.toml")).rules:
        rule.matches("layers.0.up")


def gguf_headers(generator):
    if not Path("sound.gguf").exists():
        from gguf import GGMLQuantizationType, GGUFWriter
        from numpy import uint8, zeros

        with contextlib.closing(GGUFWriter("sound.gguf", "llama")) as writer:
            writer.add_token_list(["a", "b"])
            writer.add_token_types([1, 1])
            writer.add_string("roleq.weights", "500")
            writer.add_tensor("blk.0.ffn_up.weight", zeros((2, 66), uint8), raw_dtype=GGMLQuantizationType.TQ2_0)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
    Path("file.gguf").write_bytes(mutated_bytes(generator, Path("sound.gguf").read_bytes(), 300))
    roleq_cli.account("file.gguf").file_bits_per_weight  # noqa: B018


READERS = (headers, descriptions, indexes, roles, gguf_headers)


def is_refused(reader, seed):
    """Any other error than ours is left to end the run."""
    try:
        reader(random.Random(seed))
    except roleq_cli.RoleqError:
        return True
    except BaseException as error:
        error.add_note(f"{reader.__name__}, with seed {seed}")
        raise
    return False


def main():
    import psutil

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of processor time, for each reader")
    names = {reader.__name__: reader for reader in READERS}
    parser.add_argument("--readers", nargs="+", choices=names, default=list(names))
    options = parser.parse_args()
    roleq_cli.unpack  # noqa: B018  # its libraries reserve addresses
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_CAP,) * 2)
    for reader in map(names.get, options.readers):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            refusals, end = [], time.process_time() + options.seconds
            while time.process_time() < end:
                refusals.append(is_refused(reader, len(refusals)))
        figures = {"seconds": options.seconds, "inputs": len(refusals), "refused": sum(refusals)}
        record(f"fuzzing/{reader.__name__}", figures, seeds="one for each input, from 0")


if __name__ == "__main__":
    main()
