"""A reader and an editor of packed files, written from docs/format.md with the stock library alone."""

import json
import re

import numpy as np
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

from tests.oracles import hadamard_matrix, unpacked_trits


def read_matrices(path):
    """Each matrix as (name, member) and its float64 values, with no stored rotation undone."""
    with safe_open(path, "pt") as file:
        contents = json.loads(file.metadata()["roleq.contents"])
        return {(m["name"], m.get("member")): _matrix(file, m, contents["separator"]) for m in contents["matrices"]}


def _matrix(file, entry, separator):
    stem = entry["name"] + (f"{separator}{entry['member']}" if entry.get("member") else "")
    by_row = entry["axis"] == "row"
    total = np.zeros(entry["shape"] if by_row else entry["shape"][::-1])
    for number, count in enumerate(entry["planes"], 1):
        part = stem + separator + (f"plane{number}_" if number > 1 else "")
        units = np.arange(len(total))
        if count < len(total):
            bitmap = file.get_tensor(part + "units").tolist()
            units = [unit for unit in units if bitmap[unit // 8] >> unit % 8 & 1]
        trits = unpacked_trits(file.get_tensor(part + "trits" if number > 1 else stem), count * total.shape[1])
        trits = trits.reshape(count, -1) if by_row else trits.reshape(-1, count).T
        total[units] += trits * file.get_tensor(part + "scales").double().numpy()[:, None]
    if entry.get("cross"):
        total *= file.get_tensor(stem + separator + "cross").double().numpy()
    total = total if by_row else total.T
    if block := entry.get("hadamard"):
        transposed = entry.get("transposed")
        return (
            hadamard_matrix(len(total), block) @ total if transposed else total @ hadamard_matrix(total.shape[1], block)
        )
    return total


def rewrite(path, edit):
    """Let `edit(header, data by name)` change a packed file, then make its checksums right again."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    data = {
        name: bytearray(raw[end:][slice(*e["data_offsets"])]) for name, e in header.items() if name != "__metadata__"
    }
    edit(header, data)
    header["__metadata__"]["roleq.checksums"] = "".join(xxh3_64_hexdigest(bytes(data[name])) for name in sorted(data))
    header["__metadata__"]["roleq.header_checksum"] = "0" * 16
    text = json.dumps(header, separators=(",", ":")).encode()
    start = len(text).to_bytes(8, "little") + text
    start = re.sub(rb'(?<="roleq.header_checksum":")0{16}', xxh3_64_hexdigest(start).encode(), start)
    path.write_bytes(start + b"".join(data[name] for name in sorted(data, key=lambda n: header[n]["data_offsets"])))
