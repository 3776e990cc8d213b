import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import roleq_cli
from tests.tiny_models import save_tiny_model

ROOT = Path(__file__).parents[2]


def test_accounts_parts_add_up_to_the_files_size(roleq, packed):
    total = roleq("account", "--json").json["total"]
    assert (total["payload_bytes"], total["padding_trits"], total["scale_bytes"]) == (2 * 17, 2, 12 * 4 + 12 * 2)
    assert total["bits_per_weight"] == 8 * (34 + 72) / 168
    assert total["file_bits_per_weight"] == 8 * packed.stat().st_size / 175
    text = roleq("account").out
    parts = re.findall(r"([\d,]+) +[\d.]+%$", text, re.MULTILINE)
    *parts, whole = (int(part.replace(",", "")) for part in parts)
    assert sum(parts) == whole == total["file_bytes"] == packed.stat().st_size
    assert re.search(r"log2\(3\), a lower bound +1.58496", text)


def test_a_bare_account_finds_packed_files_and_models_or_fails(roleq, source, tmp_path):
    roleq("account").refused("no packed file")
    roleq("quantize", source, save_tiny_model(tmp_path / "m"), "--role", "reader")
    found = roleq("account", "--json").json
    assert [file["path"] for file in found["files"]] == ["m.roleq", "w.roleq.safetensors"]
    sizes = [Path(name).stat().st_size for name in ("m.roleq/model.safetensors", "w.roleq.safetensors")]
    assert found["total"]["file_bytes"] == sum(sizes)


def test_a_file_that_is_not_packed_shows_what_it_holds(roleq, source):
    found = roleq("account", source, "--json").json
    assert (found["files"][0]["packed"], found["total"]["file_bytes"]) == (False, source.stat().st_size)
    assert "BF16" in roleq("account", source).out


def test_matrices_are_grouped_unless_all_are_asked_for(roleq, tmp_path):
    roleq("quantize", save_tiny_model(tmp_path / "m"))
    grouped, every = roleq("account").out, roleq("account", "--all").out
    assert "model.layers.*.mlp.up_proj.weight" in grouped and "layers.1." not in grouped
    assert "model.layers.1.mlp.up_proj.weight" in every
    assert max(map(len, grouped.splitlines())) <= 80


@pytest.mark.parametrize(
    "arguments",
    [("quantize",), ("quantize", "x.safetensors"), ("unpack", "x", "--dtype", "int4"), ("account", "--what")],
)
def test_a_failure_is_one_json_document(roleq, arguments):
    ran = roleq(*arguments, "--json")
    assert ran.refused() == f"error: {ran.json['errors'][0]}"
    assert ran.json["ok"] is False


def test_version_and_completion(roleq):
    assert roleq("--version").out == f"roleq {roleq_cli.__version__}\n"
    environment = os.environ | {"_ROLEQ_COMPLETE": "complete_bash", "COMP_WORDS": "roleq qu", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "roleq_cli"], env=environment, text=True).split() == [
        "quantize"
    ]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "numba", "torch"}),
        (["export", "--help"], {"numpy", "gguf"}),
        (["account"], {"numba", "torch"}),
        (["verify", "w.roleq.safetensors"], {"numba", "torch"}),
        (["verify", "w.roleq.safetensors", "--against", "w.safetensors"], {"torch", "transformers"}),
        (["unpack", "w.roleq.safetensors"], {"torch", "transformers"}),
        (["quantize", "w.safetensors", "--role", "reader", "--force"], {"torch", "transformers"}),
    ],
)
def test_commands_import_only_what_they_need(packed, arguments, unwanted):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "roleq_cli", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported and not imported & unwanted


def test_a_first_run_says_that_it_is_compiling(packed, tmp_path):
    command = [sys.executable, "-m", "roleq_cli", "unpack", packed, "--force"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    runs = [subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in range(2)]
    assert ["compiling" in ran.stderr for ran in runs] == [True, False]


def test_nothing_follows_the_error_of_a_command_that_has_loaded_transformers():
    command = [sys.executable, "-m", "roleq_cli", "convert", save_tiny_model(Path("m")), "--bits", "1"]
    assert len(subprocess.run(command, capture_output=True, text=True).stderr.splitlines()) == 1


def test_a_closed_pipe_is_no_failure(packed):
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([sys.executable, "-m", "roleq_cli", "verify", packed], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (0, b"")


@pytest.mark.skipif(os.name == "nt", reason="runs a shell script")
def test_the_examples_run():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert "sound: True" in subprocess.check_output([sys.executable, ROOT / "examples/fit_and_pack.py"], text=True)
    printed = subprocess.check_output(["sh", ROOT / "examples/pipeline.sh"], env=environment, text=True)
    assert "bits per weight: 1.7" in printed and "a damaged file exits with 1" in printed


LAYERS = [{"ternary"}, {"checkpoint"}, {"runtime"}, {"evaluation", "gguf_export"}, {"conversion"}, {"commands"}]


def test_imports_point_down_the_layers():
    for height, layer in enumerate(LAYERS):
        for folder in layer:
            forbidden = set().union(*LAYERS[height:]) - {folder}
            for path in (ROOT / "roleq_cli" / folder).rglob("*.py"):
                assert not set(re.findall(r"(?:from|import) roleq_cli\.(\w+)", path.read_text("utf-8"))) & forbidden, (
                    path
                )
