import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import roleq_cli
from roleq_cli.ternary.definition import plain_fit
from tests.format_reader import read_matrices
from tests.oracles import relative_error
from tests.tiny_models import FAMILIES, edit_config, save_tiny_model, some_tokens, stock_logits


def round_trip(tensors, metadata=None, **options):
    save_file(tensors, "t.safetensors", metadata)
    report = roleq_cli.quantize("t.safetensors", force=True, **{"role": "reader"} | options)
    assert roleq_cli.verify(report.output, against="t.safetensors", all_units=True).faults == ()
    return report, load_file(roleq_cli.unpack(report.output, force=True).output)


def exact(matrix, by_row=True):
    trits, scales = plain_fit((matrix if by_row else matrix.T).double().numpy())
    fitted = torch.tensor(trits * scales[:, None]).to(matrix.dtype)
    return fitted if by_row else fitted.T


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("role", "axis", "by_row"),
    [("reader", "role", True), ("writer", "role", False), ("writer", "row", True), ("reader", "column", False)],
)
def test_unpack_gives_the_exact_fit_in_the_sources_type(dtype, role, axis, by_row):
    weights = torch.randn(7, 11).to(dtype)
    report, back = round_trip({"w": weights}, role=role, axis=axis)
    torch.testing.assert_close(back["w"], exact(weights, by_row), rtol=1e-15, atol=0)
    assert report.error == pytest.approx(relative_error(weights.double(), back["w"].double()), rel=1e-6)


def test_8_bit_floats_get_bfloat16_scales_and_unpack_to_bfloat16():
    weights = torch.randn(6, 9).to(torch.float8_e5m2)
    assert torch.equal(round_trip({"w": weights})[1]["w"], exact(weights.bfloat16()))


@pytest.mark.parametrize("planes", [1, 2, 4])
def test_a_reader_written_from_the_docs_agrees_with_unpack_and_the_reported_error(planes):
    weights = torch.randn(13, 21)
    report, back = round_trip({"w": weights}, role="writer", planes=planes)
    np.testing.assert_allclose(read_matrices(report.output)["w", None], back["w"], rtol=1e-6)
    assert report.error == pytest.approx(relative_error(weights, back["w"]), rel=1e-3)
    assert report.account.matrices[0].fit == ("exact" if planes == 1 else "joint")


def test_planes_that_add_up_past_the_largest_float16_unpack_to_it():
    assert round_trip({"w": torch.tensor([[65504, 65504, 65504, 4e4, 3e4]]).half()}, planes=3)[1]["w"].isfinite().all()


def test_huge_values_have_a_finite_error():
    weights = torch.randn(5, 9, dtype=torch.float64)
    assert round_trip({"w": weights * 2.0**664})[0].error == pytest.approx(relative_error(weights, exact(weights)))


def test_all_that_is_not_a_matrix_is_copied_bit_for_bit_and_counted():
    others = {
        "empty": torch.zeros(0, 4),
        "scalar": torch.tensor(torch.nan),
        "integers": torch.arange(6).reshape(2, 3),
        "flags": torch.tensor([[True, False, True]]),
        "vector": torch.randn(5).half(),
        "convolution": torch.randn(40, 30, 3, 3),
    }
    notes = []
    report, back = round_trip(others | {"w": torch.randn(3, 4)}, {"é": 'a "quote"'}, progress=notes.append)
    for name, tensor in others.items():
        assert (back[name].dtype, back[name].shape) == (tensor.dtype, tensor.shape)
        assert back[name].numpy().tobytes() == tensor.numpy().tobytes()
    assert report.account.kept_bytes == sum(tensor.nbytes for tensor in others.values())
    assert report.account.file_bytes == report.output.stat().st_size
    assert safe_open("t.unpacked.safetensors", "pt").metadata() == {"é": 'a "quote"'}
    assert any("'convolution'" in getattr(note, "text", "") for note in notes)


def test_names_that_collide_with_ours_or_look_like_markup_stay_text(roleq):
    names = ["w", "w:scales", "w::scales", ":rotation", "[bold red]x[/]", "a\x1b[31m\nb", "重み", "", "roleq.checksums"]
    tensors = {name: torch.randn(3, 4) for name in names}
    report, back = round_trip(tensors)
    assert all(torch.equal(back[name], exact(tensors[name])) for name in names)
    table = roleq("account", report.output).out
    assert all(name in table for name in ("[bold red]x[/]", r"a\x1b[31m\nb", "重み"))
    assert "\x1b" not in table


def test_each_member_of_a_declared_stack_gets_its_own_scales():
    stack = torch.randn(3, 4, 7)
    Path("roles.toml").write_text('[roles]\nexperts = { role = "writer", stack = true, transposed = true }')
    report, back = round_trip({"experts": stack}, role=None, roles="roles.toml")
    assert torch.equal(back["experts"], torch.stack([exact(member, by_row=True) for member in stack]))
    np.testing.assert_array_equal(read_matrices(report.output)["experts", 2], back["experts"][2])


def test_the_same_input_gives_the_same_bytes_at_any_thread_count():
    save_file({"a": torch.randn(700, 900), "b": torch.randn(900, 700).half()}, "t.safetensors")
    outputs = [
        roleq_cli.quantize("t.safetensors", f"{n}", role=["a=reader", "writer"], threads=n).output for n in (1, 2, 5)
    ]
    assert len({output.read_bytes() for output in outputs}) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_its_roles_and_loads_in_stock_transformers(family, tmp_path):
    report = roleq_cli.quantize(save_tiny_model(tmp_path / "m", family))
    original, back = (
        load_file("m/model.safetensors"),
        load_file(roleq_cli.unpack("m.roleq").output / "model.safetensors"),
    )
    assert original.keys() == back.keys()
    for name, tensor in original.items():
        module = name.split(".")[-2]
        if tensor.ndim == 1 or module in ("embed_tokens", "wte", "wpe", "lm_head", "gate"):
            assert torch.equal(back[name], tensor), name
        else:
            reads = module not in ("o_proj", "down_proj", "c_proj", "w2")
            assert torch.equal(back[name], exact(tensor, by_row=reads != (family == "gpt2"))), name
    assert stock_logits("m.unpacked", some_tokens()).isfinite().all()
    assert json.loads(Path("m.unpacked/config.json").read_text()) == json.loads(Path("m/config.json").read_text())
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (report.output / name).read_bytes() == (tmp_path / "m" / name).read_bytes()


def test_stacked_experts_are_known_to_the_table(tmp_path):
    report = roleq_cli.quantize(save_tiny_model(tmp_path / "m", "mixtral", saving={"save_original_format": False}))
    experts = {(m.name.split(".")[-1], m.member, m.layout.axis) for m in report.account.matrices if "experts" in m.name}
    assert experts == {
        (name, n, axis) for name, axis in (("gate_up_proj", "row"), ("down_proj", "column")) for n in range(3)
    }


def test_shards_give_the_file_that_one_checkpoint_gives_and_a_dry_run_its_size(tmp_path):
    whole = roleq_cli.quantize(save_tiny_model(tmp_path / "whole"), planes=2)
    shards = save_tiny_model(tmp_path / "shards", saving={"max_shard_size": "40kB"})
    save_file({"stale": torch.zeros(2, 2)}, shards / "model.safetensors")
    dry = roleq_cli.quantize(shards, planes=2, dry_run=True)
    assert not dry.output.exists()
    data = (roleq_cli.quantize(shards, planes=2).output / "model.safetensors").read_bytes()
    assert data == (whole.output / "model.safetensors").read_bytes()
    assert dry.account.file_bytes == len(data)


@pytest.mark.parametrize("differs", [False, True])
def test_tied_weights_stored_twice_are_stored_once_unless_they_differ(tmp_path, roleq, differs):
    weights = save_tiny_model(tmp_path / "m") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + differs
    save_file(tensors, weights)
    assert ("differs" in roleq("quantize", "m").err) == differs
    assert ("lm_head.weight" in load_file("m.roleq/model.safetensors")) == differs
    assert roleq("verify", "m.roleq", "--against", "m").code == roleq("unpack", "m.roleq").code == 0
    assert torch.equal(load_file("m.unpacked/model.safetensors")["lm_head.weight"], tensors["lm_head.weight"])


def test_ties_in_metadata_survive_and_undeclared_copies_stay_apart():
    weights = torch.randn(4, 6)
    tensors = {name: weights.clone() for name in ("a", "b", "c")}
    report, back = round_trip(tensors, {"b": "a", "dropped": "a"})
    assert [matrix.name for matrix in report.account.matrices] == ["a", "c"]
    assert back.keys() == tensors.keys()
    assert safe_open("t.unpacked.safetensors", "pt").metadata()["dropped"] == "a"


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"w": torch.tensor([[1, 2], [torch.inf, 3]])}, ["'w'", "infinity at [1, 0]"]),
        ({"q.qweight": torch.zeros(2, 2).int(), "q.g_idx": torch.zeros(2).int()}, ["GPTQ"]),
        ({"q.qweight": torch.zeros(2, 2).int()}, ["AWQ"]),
        ({"q.weight.quant_state.bitsandbytes__nf4": torch.zeros(2).byte()}, ["bitsandbytes"]),
        *(
            ({"q.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), name: torch.ones(1)}, ["'q.weight'", name])
            for name in ("q.weight_scale_inv", "q.weight_scale", "q.scale_weight", "q.scale")
        ),
        ({"w": torch.ones(2, 2).to(torch.float8_e4m3fn), "w_scale": torch.ones(1)}, ["'w'", "own scales"]),
    ],
)
def test_what_is_not_plain_weights_is_refused_and_nothing_is_left(roleq, tmp_path, tensors, words):
    save_file(tensors, "t.safetensors")
    roleq("quantize", "t.safetensors", "--role", "reader").refused("t.safetensors", *words)
    assert [path.name for path in tmp_path.iterdir()] == ["t.safetensors"]


def test_quantized_models_are_refused_by_name(roleq, packed, tmp_path):
    roleq("quantize", packed, "--role", "reader").refused("already packed")
    edit_config(save_tiny_model(tmp_path / "m"), quantization_config={"quant_method": "awq"})
    roleq("quantize", "m").refused("'awq'")


@pytest.mark.parametrize(("value", "cause"), [(1e6, "too large"), (1e-20, "too small")])
@pytest.mark.parametrize("planes", [1, 2])
def test_a_type_too_narrow_for_a_value_is_refused(roleq, value, cause, planes):
    save_file({"w": torch.full((2, 3), value)}, "t.safetensors")
    quantize = ("quantize", "t.safetensors", "--role", "reader", "--planes", planes)
    roleq(*quantize, "--scale-dtype", "float16").refused("'w'", cause)
    assert roleq(*quantize).code == 0
    roleq("unpack", "t.roleq.safetensors", "--dtype", "float16").refused("'w'", cause)
    assert not Path("t.unpacked.safetensors").exists()


def test_several_sources_go_on_past_a_failure_and_pass_over_packed_files(roleq, source, packed):
    Path("bad.safetensors").write_bytes(b"")
    save_file({"only": torch.randn(2, 3)}, "other.safetensors")
    ran = roleq(
        "quantize",
        "bad.safetensors",
        packed,
        source,
        "other.safetensors",
        "-o",
        "out",
        "--role",
        "reader",
        "--role",
        "only=writer",
    )
    ran.refused("bad.safetensors")
    assert "passed over" in ran.err
    assert sorted(path.name for path in Path("out").iterdir()) == ["other.roleq.safetensors", "w.roleq.safetensors"]


def test_two_sources_cannot_share_an_output(roleq, source):
    Path("b").mkdir()
    shutil.copy(source, "b")
    roleq("quantize", source, "b/w.safetensors", "-o", "out", "--role", "reader", "--force").refused("earlier source")
