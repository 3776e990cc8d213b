import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import roleq_cli
from tests.tiny_models import relative_difference, save_tiny_model, sentences

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def convert(launcher, output):
    command = [sys.executable, *launcher, "-m", "tests.conversion.worker", "convert", "m", "-o", output, "--json"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    options = ["--device", "cpu", "--threads", "1", "--calibration", "text.txt"]
    return subprocess.run([*command, *options], env=environment, capture_output=True, text=True, timeout=600)


def seen_by(rank):
    return {name: tensor.clone() for name, tensor in load_file(f"seen.{rank}").items()}


def test_two_workers_do_what_one_does_and_resume_after_one_is_killed():
    save_tiny_model(Path("m"))
    Path("text.txt").write_text("\n".join(sentences(40)), "utf-8")
    alone = convert([], "alone")
    assert alone.returncode == 0, alone.stderr
    one = seen_by(0)

    Path("fatal").touch()
    killed = convert(TORCHRUN, "out")
    assert killed.returncode and not Path("out").exists()
    assert "error: another worker has stopped" in killed.stderr or "error: interrupted" in killed.stderr
    first_block = seen_by(0)
    for name, tolerance in (("inputs", 1e-5), ("drift", 1e-5), ("outputs", 1e-3)):  # the last is kept in 16 bits
        assert relative_difference(first_block[name], one[name]) < tolerance

    Path("fatal").unlink()
    resumed = convert(TORCHRUN, "out")
    assert resumed.returncode == 0, resumed.stderr
    first, second, report = seen_by(0), seen_by(1), json.loads(resumed.stdout)
    assert "inputs" not in first and "resuming" in resumed.stderr
    assert relative_difference(first["shared gradients"], first["own gradients"]) < 1e-5
    assert torch.equal(first["weights"], second["weights"])
    assert report["held_out_kl"] == pytest.approx(json.loads(alone.stdout)["held_out_kl"], rel=0.2)
    assert roleq_cli.verify("out").ok and not Path("out.work").exists()
