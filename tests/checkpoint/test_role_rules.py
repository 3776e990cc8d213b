from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.tiny_models import edit_config, save_tiny_model

ROLES = '[roles]\n"u*" = "writer"\n\n"*" = { role = "reader" }\n'


def roles_of(ran):
    return {matrix["name"]: matrix["role"] for matrix in ran.json["files"][0]["matrices"]}


def test_options_come_before_the_file_then_the_table_then_a_bare_role(roleq, tmp_path):
    save_tiny_model(tmp_path / "m")
    Path("r.toml").write_text('[roles]\n"*.q_proj.*" = "keep"\n"*.k_proj.*" = "writer"')
    ran = roleq(
        "quantize",
        "m",
        "--role",
        "*.0.*.q_proj.weight=writer",
        "--roles",
        "r.toml",
        "--role",
        "writer",
        "--dry-run",
        "--json",
    )
    attention = {name.removeprefix("model.layers."): role for name, role in roles_of(ran).items()}
    assert attention["0.self_attn.q_proj.weight"] == attention["1.self_attn.k_proj.weight"] == "writer"
    assert attention["1.self_attn.v_proj.weight"] == "reader"
    assert not {"1.self_attn.q_proj.weight", "model.embed_tokens.weight"} & attention.keys()
    assert "nothing to do" in ran.err
    assert "does not keep a language model usable" in ran.err


def test_a_lone_file_and_an_unknown_family_use_no_table(roleq, tmp_path):
    edit_config(save_tiny_model(tmp_path / "m"), model_type="novel")
    roleq("quantize", "m/model.safetensors").refused("has no role")
    roleq("quantize", "m").refused("has no role", "'novel'")


def test_the_starter_file_works_once_it_is_filled_in(roleq):
    names = ["layers.0.w", "layers.1.w", 'odd[1]*"\x7f']
    save_file({name: torch.randn(2, 3) for name in names}, "t.safetensors")
    starter = roleq("quantize", "t.safetensors").out
    assert starter.count('"?"') == 2
    Path("r.toml").write_text(starter)
    roleq("quantize", "t.safetensors", "--roles", "r.toml").refused("'?' is not one of reader, writer, keep")
    Path("r.toml").write_text(starter.replace('"?"', '"writer"'))
    assert roles_of(roleq("quantize", "t.safetensors", "--roles", "r.toml", "--json")) == dict.fromkeys(names, "writer")


@pytest.mark.parametrize(
    "text",
    [
        ROLES,
        "\ufeff" + ROLES.replace("\n", "\r\n"),
        ROLES.replace("\n", "\r"),
        ROLES.replace("role", "Role").replace("writer", "WRITER"),
    ],
)
def test_a_roles_file_reads_alike_however_it_is_saved(roleq, source, text):
    Path("r.toml").write_bytes(text.encode())
    assert roles_of(roleq("quantize", source, "--roles", "r.toml", "--json")) == {"up": "writer", "down": "reader"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ROLES.encode("utf-16"), "UTF-8"),
        (b'up = "reader"', "[roles]"),
        (b'[roles]\na.b = "reader"', "needs quotes"),
        (b'[roles]\nup = { role = "reader", transpose = true }', "transpose = True"),
        (b'[roles]\nnowhere = "keep"', "'nowhere' matches no matrix"),
        (b'[roles]\ngain = "reader"', "'gain' matches no matrix"),
        (b"a = " + b"[" * 5000, "not TOML"),
        (b"#" * 10_000_001, "limit"),
    ],
    ids=range(8),
)
def test_a_bad_roles_file_is_refused_with_its_cause(roleq, source, data, cause):
    Path("r.toml").write_bytes(data)
    roleq("quantize", source, "--roles", "r.toml", "--role", "reader").refused("r.toml", cause)


def test_bad_role_options_are_refused(roleq, source):
    roleq("quantize", source, "--role", "row").refused("'row' is not one of")
    roleq("quantize", source, "--role", "reader", "--role", "writer").refused("only one role")


@pytest.mark.parametrize("rule", ["x" + ".a" * 900 + " = 1", "x = " + "[" * 5000], ids=["dots", "brackets"])
def test_a_deeply_nested_roles_file_is_refused(roleq, source, tmp_path, rule):
    (tmp_path / "roles.toml").write_text(f"[roles]\nup = 'reader'\n{rule}\n")
    roleq("quantize", source, "--roles", "roles.toml").refused("roles.toml", "64 dots" if "." in rule else "not TOML")
