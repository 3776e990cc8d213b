import json
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

from roleq_cli.commands.app import run

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or one test process would spin on the core that the other needs
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(42)


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words, code=2):
        """The one line of the refusal, which must hold these words."""
        lines = [line for line in self.err.splitlines() if not line.startswith(("note:", "progress:"))]
        assert (self.code, len(lines)) == (code, 1), self.err
        for word in words:
            assert word in lines[0]
        return lines[0]


@pytest.fixture
def roleq(capsys):
    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return call


@pytest.fixture
def source(tmp_path):
    """w.safetensors, with two matrices and a vector."""
    tensors = {"up": torch.randn(12, 7), "down": torch.randn(7, 12).bfloat16(), "gain": torch.randn(7)}
    save_file(tensors, tmp_path / "w.safetensors", {"made": "here"})
    return tmp_path / "w.safetensors"


@pytest.fixture
def packed(source, roleq):
    assert roleq("quantize", source, "--role", "reader", "--role", "down=writer").code == 0
    return source.with_name("w.roleq.safetensors")
