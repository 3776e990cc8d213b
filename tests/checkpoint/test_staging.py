import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from roleq_cli.checkpoint.staging import staged
from tests.tiny_models import save_tiny_model

# Runs roleq, and sends it a signal just before its Nth rename.
SIGNALLED = """
import itertools, os, sys
from roleq_cli.commands.app import run
calls, moment, number = itertools.count(), int(sys.argv[1]), int(sys.argv[2])
def wrapped(function):
    return lambda *a, **k: (next(calls) == moment and os.kill(os.getpid(), number), function(*a, **k))[1]
os.rename, os.replace = wrapped(os.rename), wrapped(os.replace)
sys.exit(run(sys.argv[3:]))
"""


def snapshot(folder="."):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_an_existing_output_needs_force(roleq, source, packed):
    before = snapshot()
    roleq("quantize", source, "--role", "writer").refused("--force")
    assert snapshot() == before
    assert roleq("quantize", source, "--role", "writer", "--force").code == 0
    assert snapshot().keys() == before.keys() and snapshot() != before


def test_an_input_is_never_replaced(roleq, source, packed, tmp_path):
    Path("link").symlink_to(source)
    Path("hard").hardlink_to(source)
    save_tiny_model(tmp_path / "outer" / "m")
    before = snapshot()
    for output in (source, "link", "hard", "."):
        roleq("quantize", source, "--role", "reader", "-o", output, "--force").refused("input")
    for output in ("outer", "outer/m", "outer/m/config.json"):
        roleq("quantize", "outer/m", "-o", output, "--force").refused("input")
    roleq("unpack", packed, "-o", packed, "--force").refused("input")
    assert snapshot() == before


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_is_replaced_only_if_roleq_wrote_all_of_it(roleq, tmp_path, name):
    save_tiny_model(tmp_path / "m")
    assert roleq("quantize", "m").code == roleq("quantize", "m", "--force").code == 0
    Path("m.roleq", name).write_text("mine")
    before = snapshot()
    roleq("quantize", "m", "--force").refused(name, "did not write")
    assert snapshot() == before


def test_a_users_folder_with_the_work_folders_name_is_left_alone(roleq, source):
    Path("out.work/new").mkdir(parents=True)
    roleq("quantize", source, "--role", "reader", "-o", "out").refused("out.work")
    assert Path("out.work/new").exists()


def test_a_second_run_at_one_output_is_refused(roleq, source):
    with staged(Path("out"), [], folder=False, force=False) as stage:
        stage.path.write_text("first")
        roleq("quantize", source, "--role", "reader", "-o", "out").refused("another run")
    assert Path("out").read_text() == "first"


def test_a_full_disk_leaves_the_old_output(roleq, source, packed, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot()
    monkeypatch.setattr(os, "fsync", full)
    roleq("quantize", source, "--role", "writer", "--force").refused("w.roleq.safetensors", "No space left")
    assert snapshot() == before


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize(("moment", "number"), [(0, "SIGKILL"), (1, "SIGKILL"), (2, "SIGKILL"), (1, "SIGINT")])
def test_a_kill_while_replacing_a_folder_loses_nothing_and_a_rerun_clears_up(roleq, tmp_path, moment, number):
    save_tiny_model(tmp_path / "m")
    replacing = ["quantize", "m", "--axis", "row", "--force"]
    roleq(*replacing)
    new, finished = snapshot("m.roleq"), snapshot()
    roleq("quantize", "m", "--force")
    old = snapshot("m.roleq")
    ran = subprocess.run([sys.executable, "-c", SIGNALLED, str(moment), str(getattr(signal, number).value), *replacing])
    assert ran.returncode == (130 if number == "SIGINT" else -signal.SIGKILL)
    assert snapshot("m.roleq" if Path("m.roleq").exists() else "m.roleq.work/old") == (new if moment == 2 else old)
    assert roleq(*replacing).code == 0
    assert snapshot() == finished


def test_a_slash_names_a_folder_and_a_dry_run_notes_a_taken_output(roleq, source):
    quantize = ("quantize", source, "--role", "reader", "-o", "out/")
    assert roleq(*quantize).code == 0
    assert Path("out/w.roleq.safetensors").is_file()
    assert "needs --force" in roleq(*quantize, "--dry-run").err


@pytest.mark.skipif(os.name == "nt", reason="uses POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_an_output_is_as_private_as_its_source(roleq, source, mode):
    source.chmod(mode)
    umask = os.umask(0o022)
    roleq("quantize", source, "--role", "reader")
    os.umask(umask)
    assert Path("w.roleq.safetensors").stat().st_mode & 0o777 == mode
