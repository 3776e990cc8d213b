"""Each limit that docs/reference.md states is refused just beyond it."""

import json
import struct
from pathlib import Path

import pytest

import roleq_cli
from tests.tiny_models import save_tiny_model


def of_size(name, size, start=b""):
    with Path(name).open("wb") as file:
        file.write(start)
        file.truncate(size)
    return name


def test_a_header(roleq):
    of_size("w.safetensors", 100_000_009, (100_000_001).to_bytes(8, "little") + b"{")
    roleq("account", "w.safetensors").refused("w.safetensors", "100,000,000 bytes")


@pytest.mark.parametrize(("dimensions", "code"), [(64, 0), (65, 2)])
def test_a_tensors_dimensions(roleq, dimensions, code):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1] * dimensions, "data_offsets": [0, 1]}}).encode()
    Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"1")
    assert roleq("account", "w.safetensors").code == code


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_config_or_an_index(roleq, source, name):
    of_size(name, 100_000_001)
    roleq("account", ".").refused(name, "100,000,000 bytes")
    Path(name).write_text('{"a":' + "[" * 100_000)
    roleq("account", ".").refused(name, "not valid JSON")


def test_a_roles_file(roleq, source):
    roleq("quantize", source, "--roles", of_size("r.toml", 10_000_001)).refused("r.toml", "10,000,000 bytes")
    for text, cause in (("a." * 65 + "a = 1", "64 dots"), ("a = " + "[" * 100_000, "not TOML")):
        Path("r.toml").write_text(text)
        roleq("quantize", source, "--roles", "r.toml").refused("r.toml", cause)


def test_a_gguf_header(roleq):
    Path("m.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 10_000_001, 0))
    roleq("account", "m.gguf").refused("m.gguf", "10,000,000 items")


def test_a_gguf_type_that_is_too_new_is_not_called_damage(roleq):
    Path("m.gguf").write_bytes(struct.pack("<4sIQQQ1sIQIQ", b"GGUF", 3, 1, 0, 1, b"w", 1, 64, 999, 0))
    roleq("account", "m.gguf").refused("m.gguf", "'w' has the type 999")


def test_texts(roleq):
    model = save_tiny_model(Path("m"))
    Path("t.jsonl").write_text(json.dumps({"text": "a" * 20_000_000}))
    roleq("convert", model, "--calibration", "t.jsonl").refused("t.jsonl", "line 1", "20,000,000 characters")
    Path("t.txt").write_bytes(b"a" * 100_000_001)
    roleq("eval", model, "--text", "t.txt").refused("t.txt", "100,000,000 bytes")
    with pytest.raises(roleq_cli.RoleqError, match="10,000,000 characters"):
        roleq_cli.generate(model, "a" * 10_000_001)
