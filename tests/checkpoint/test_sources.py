import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from roleq_cli import RoleqError
from roleq_cli.checkpoint.sources import open_source
from tests.tiny_models import save_tiny_model

COMMIT = "a" * 40


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (pickle.dumps({"a": [1, 2, 3]}), "pickle"),
        (b"PK\x03\x04" + bytes(60), "pickled PyTorch"),
        (b"GGUF\x03\0\0\0" + bytes(60), "GGUF"),
        (b"", "empty"),
        (with_header({"w": entry([9], 0, 9)}, b"1234"), "cut off"),
        (with_header({"w": entry([9], 0, 9)})[:20], "cut off"),
        (with_header({"w": entry([10**9] * 2, 0, 4, "F32")}, b"1234"), "claims the shape"),
        (with_header({"w": entry([10**9] * 2, 0, 10**18)}, b"1234"), "cut off"),
        (with_header({"w": entry([1], 0, 1, "F99")}, b"1"), "unknown type"),
        (with_header({"\ud800": entry([1], 0, 1)}, b"1"), "no valid name"),
        (with_header(b'{"a":' + b"[" * 100_000), "not valid JSON"),
        (with_header(b'{"a":{},"a":{}}'), "twice"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "at most"),
    ],
    ids=range(15),
)
def test_an_impostor_is_refused_as_what_it_is(roleq, data, what):
    Path("w.safetensors").write_bytes(data)
    roleq("quantize", "w.safetensors", "--role", "reader").refused("w.safetensors", what)
    roleq("verify", "w.safetensors").refused(what, code=1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from(["U8", "F16"])), max_size=3),
    st.integers(0, 4),
)
def test_headers_are_accepted_exactly_when_the_stock_library_accepts_them(tensors, size):
    header = {f"t{i}": entry([n], start, start + n, dtype) for i, (start, n, dtype) in enumerate(tensors)}
    Path("w.safetensors").write_bytes(with_header(header, bytes(range(size))))
    try:
        theirs = {name: tensor.numpy().tobytes() for name, tensor in load_file("w.safetensors").items()}
    except SafetensorError:
        with pytest.raises(RoleqError):
            open_source("w.safetensors")
    else:
        assert {
            name: tensor.read().tobytes() for name, tensor in open_source("w.safetensors").tensors.items()
        } == theirs


def test_a_large_unaligned_matrix_is_read_rightly(roleq):
    weights = torch.randn(300, 400)
    header = {"odd": entry([1], 0, 1), "w": entry([300, 400], 1, 1 + weights.nbytes, "F32")}
    Path("a.safetensors").write_bytes(with_header(header, b"x" + weights.numpy().tobytes()))
    save_file({"w": weights}, "b.safetensors")
    assert roleq("quantize", "a.safetensors", "b.safetensors", "--role", "writer").code == 0
    assert torch.equal(*(safe_open(f"{name}.roleq.safetensors", "pt").get_tensor("w") for name in "ab"))


@pytest.mark.parametrize(
    ("shard_of", "cause"),
    [
        ({"a": "1.safetensors", "b": "1.safetensors"}, "stale: 'b' is not in"),
        ({"a": "both.safetensors"}, "stale: it does not list 'b'"),
        ({"a": "1.safetensors", "b": "2.safetensors"}, "'2.safetensors' is missing"),
        ({"a": "../w.safetensors"}, "outside the folder"),
        ({"a": "/w.safetensors"}, "outside the folder"),
        ({"a": "1.safetensors", "b": "both.safetensors"}, "'a' is also in"),
        ([], "weight_map"),
    ],
)
def test_a_wrong_index_is_refused_before_any_work(roleq, shard_of, cause):
    Path("m").mkdir()
    save_file({"a": torch.ones(2, 2)}, "m/1.safetensors")
    save_file({"a": torch.ones(2, 2), "b": torch.ones(2, 2)}, "m/both.safetensors")
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    roleq("quantize", "m", "--role", "reader").refused(cause)
    assert not list(Path().glob("m.*"))


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A model as the Hub's cache holds it, under a path with a space and an accent."""
    repository = tmp_path / "mon café" / "models--acme--tiny"
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for path in save_tiny_model(repository / "blobs").iterdir():
        (snapshot / path.name).symlink_to(path)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    return snapshot


def test_a_cached_model_works_by_id_folder_or_file_and_the_cache_is_untouched(roleq, cached):
    before = sorted(cached.parents[2].rglob("*"))
    assert roleq("quantize", "acme/tiny").code == roleq("quantize", cached, "--force").code == 0
    assert roleq("quantize", cached / "model.safetensors", "--role", "reader").code == 0
    assert Path("model.roleq.safetensors").exists()
    assert not any(path.is_symlink() for path in Path("tiny.roleq").iterdir())
    assert sorted(cached.parents[2].rglob("*")) == before
    roleq("quantize", "acme/absent").refused("acme/absent", "no such file or folder")


def test_the_output_of_a_read_only_file_goes_to_the_current_folder(roleq, source):
    Path("locked").mkdir()
    shutil.move(source, "locked")
    Path("locked").chmod(0o555)
    assert roleq("quantize", "locked/w.safetensors", "--role", "reader").code == 0
    assert Path("w.roleq.safetensors").exists()


def test_a_model_that_was_cached_without_its_card_opens_offline(roleq, cached):
    cache = pytest.importorskip("huggingface_hub._tree_cache", reason="older clients do not know what is missing")
    listed = {name: cache.TreeCacheEntry(1, "0" * 40) for name in ("README.md", "config.json", "model.safetensors")}
    cache.write_tree_cache(str(cached.parents[1]), COMMIT, listed)
    assert roleq("quantize", "acme/tiny").code == 0


def test_a_key_that_stands_twice_in_a_config_is_named(roleq, cached):
    (cached / "config.json").write_text('{"model_type": "llama", "rope_scaling": null, "rope_scaling": {}}')
    roleq("quantize", cached).refused("config.json", "'rope_scaling' stands twice")
