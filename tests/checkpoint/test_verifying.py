import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import roleq_cli
from tests.format_reader import read_matrices, rewrite
from tests.oracles import relative_error, threshold_rule_losses
from tests.tiny_models import save_tiny_model

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_changed_byte_anywhere_is_a_fault_and_unpack_refuses(packed):
    sound = packed.read_bytes()
    for position in range(len(sound)):
        packed.write_bytes(sound[:position] + bytes([sound[position] ^ 1 << position % 8]) + sound[position + 1 :])
        assert not roleq_cli.verify(packed).ok, position
        if position % 16 == 0:
            with pytest.raises(roleq_cli.RoleqError):
                roleq_cli.unpack(packed)
    assert not list(Path().glob("*unpacked*"))


def test_the_damaged_tensor_is_named(roleq, packed):
    packed.write_bytes(packed.read_bytes()[:-1] + b"\0")
    roleq("verify", packed).refused("'up'", "checksum", code=1)
    roleq("unpack", packed).refused("'up'", "checksum")


@pytest.mark.parametrize(
    ("name", "position", "values", "cause"),
    [("up", 0, [243], "243"), ("up", 16, [242], "padding"), ("up:scales", 2, [0xC0, 0x7F], "not finite")],
)
def test_invalid_data_is_found_even_under_a_right_checksum(roleq, packed, name, position, values, cause):
    rewrite(packed, lambda header, data: data[name].__setitem__(slice(position, position + len(values)), values))
    roleq("verify", packed).refused(repr(name), cause, code=1)


def test_a_newer_version_cannot_be_checked_but_a_damaged_one_is_a_fault(roleq, packed):
    sound = packed.read_bytes()
    packed.write_bytes(sound.replace(b'"roleq.version":"1"', b'"roleq.version":"2"'))
    roleq("verify", packed).refused("damaged", code=1)
    rewrite(packed, lambda header, data: None)
    for command in ("verify", "unpack", "account"):
        roleq(command, packed).refused("format version 2")


@pytest.mark.parametrize(
    "key", ["name", "shape", "role", "axis", "dtype", "scale_dtype", "fit", "planes", "hadamard", "member", "cross"]
)
def test_a_senseless_description_is_a_fault(packed, key):
    sound = packed.read_bytes()
    for value in ("x", 5, -1, [], [10**12, 10**12], [[]], {}, 1.5):

        def edit(header, data, value=value):
            contents = json.loads(header["__metadata__"]["roleq.contents"])
            contents["matrices"][0][key] = value
            header["__metadata__"]["roleq.contents"] = json.dumps(contents)

        packed.write_bytes(sound)
        rewrite(packed, edit)
        assert not roleq_cli.verify(packed).ok, value


def test_errors_are_those_of_a_float_reference(roleq, source, packed):
    found = {m["name"]: m for m in roleq("verify", packed, "--against", source, "--json").json["files"][0]["matrices"]}
    for name, units in (("up", lambda matrix: matrix), ("down", np.transpose)):
        weights = load_file(source)[name].double().numpy()
        assert found[name]["error"] == pytest.approx(
            relative_error(weights, read_matrices(packed)[name, None]), rel=1e-6
        )
        assert found[name]["threshold_error"] == pytest.approx(
            threshold_rule_losses(units(weights)).sum() / (weights**2).sum(), rel=1e-6
        )
        assert (found[name]["proved_units"], found[name]["units"]) == (8, 12)
    worst = max(matrix["error"] for matrix in found.values())
    assert roleq("verify", packed, "--against", source, "--max-error", worst * 1.001).code == 0
    roleq("verify", packed, "--against", source, "--max-error", worst * 0.999).refused("above the limit", code=1)
    roleq("verify", packed, "--max-error", 1).refused("needs --against")


@pytest.mark.parametrize(
    ("name", "position", "change"),
    [
        ("up", 3, lambda byte: 242 - byte),
        ("down", 3, lambda byte: 242 - byte),
        ("down:scales", 0, lambda byte: byte ^ 2),
    ],
)
def test_a_fit_that_is_not_the_optimum_is_found(roleq, source, packed, name, position, change):
    rewrite(packed, lambda header, data: data[name].__setitem__(position, change(data[name][position])))
    assert roleq("verify", packed).code == 0
    roleq("verify", packed, "--against", source, "--all").refused("not the exact fit", code=1)


def test_either_of_two_tied_prefixes_is_accepted(roleq):
    save_file({"w": torch.tensor([[3.0, 1, 1, 1]])}, "t.safetensors")
    output = roleq_cli.quantize("t.safetensors", role="reader").output
    rewrite(
        output,
        lambda header, data: data.update({"w": bytes([2 + 6 + 18 + 54 + 81]), "w:scales": np.float32(1.5).tobytes()}),
    )
    assert roleq("verify", output, "--against", "t.safetensors").code == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gain": torch.ones(7)}, "'gain' differs"),
        ({"new": torch.ones(1)}, "'new' is missing"),
        ({"up": torch.ones(7, 12)}, "'up' is F32 [7, 12]"),
    ],
)
def test_another_source_is_a_fault(roleq, source, packed, change, cause):
    save_file(load_file(source) | change, "other.safetensors")
    roleq("verify", packed, "--against", "other.safetensors").refused(cause, code=1)


def test_several_files_end_with_the_worst_code(roleq, source, packed):
    roleq("verify", source, packed).refused("not a packed file", code=1)
    ran = roleq("verify", "absent.safetensors", source, packed, "--json")
    assert (ran.code, [file["ok"] for file in ran.json["files"]]) == (2, [False, True])


def test_the_fixture_of_version_1_still_opens_whole():
    fixture = FIXTURES / "quantized-v1.roleq.safetensors"
    assert roleq_cli.verify(fixture).ok
    back = load_file(roleq_cli.unpack(fixture, "back.safetensors").output)
    assert back["reader"].tolist() == [[3, 0, -3], [0, 0, 0]]
    assert back["writer"].tolist() == back["tied"].tolist() == [[1.5, 0], [-1.5, 8]]
    assert back["stack"].tolist() == [[[2, -2]], [[0, 5]]]
    assert back["counts"].tolist() == [1, 2, 3]


def test_the_fixture_with_joint_planes_is_what_a_reader_from_the_docs_finds():
    fixture = FIXTURES / "quantized-v1-planes.roleq.safetensors"
    back = load_file(roleq_cli.unpack(fixture, "back.safetensors", dtype="float64").output)
    assert roleq_cli.verify(fixture).ok and back["a:b"].tolist() == read_matrices(fixture)["a:b", None].tolist()


def test_joint_planes_of_another_source_are_a_fault(roleq, source):
    output = roleq_cli.quantize(source, role="reader", planes=2).output
    save_file(load_file(source) | {"up": torch.randn(12, 7)}, "other.safetensors")
    roleq("verify", output, "--against", "other.safetensors").refused("'up' is no fit", code=1)


def test_a_folders_missing_or_changed_files_are_noted(roleq, tmp_path):
    output = roleq_cli.quantize(save_tiny_model(tmp_path / "m")).output
    assert roleq("verify", output).err == ""
    (output / "config.json").unlink()
    (output / "tokenizer.json").write_text("{")
    assert len(roleq("verify", output, "--json").json["notes"]) == 2
