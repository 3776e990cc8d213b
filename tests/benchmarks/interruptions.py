"""Kill each writing command at random moments, and fill the disk under it.

Each run replaces an older output. Afterwards the old or the new one must be there whole, and a rerun must give the
new one. Runs are forked from a process that has its imports and kernels, so that the moments fall in the work.
--small-disk names an empty folder on a file system of at most 100 MB, such as a tmpfs.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import roleq_cli
from tests.benchmarks.harness import record
from tests.conversions import BEST, convert
from tests.tiny_models import save_tiny_model

REFUSED = 2


def contents(path):
    if not path.exists():
        return None
    return path.read_bytes() if path.is_file() else {inner.name: contents(inner) for inner in path.iterdir()}


def forked(job, kill_after=None):
    """The job's exit code."""
    if not (child := os.fork()):
        code = 1
        try:
            job()
            code = 0
        except roleq_cli.RoleqError:
            code = REFUSED
        finally:
            os._exit(code)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill(job, generator, seconds, folder):
    return forked(job, generator.uniform(0, seconds)) != 0


def fill_disk(job, generator, seconds, folder):
    """The disk fills after the job has looked at its free space."""

    def believing_in_room():
        usage = shutil.disk_usage(folder)
        shutil.disk_usage = lambda path: usage._replace(free=1 << 50)
        job()

    free = shutil.disk_usage(folder).free
    (folder / "ballast").write_bytes(bytes(free - min(int(2 ** generator.uniform(10, 21)), free)))
    code = forked(believing_in_room)
    (folder / "ballast").unlink()
    assert code in (0, REFUSED), "a full disk gave a traceback"
    return code == REFUSED


def trial(write, mishap, folder, count):
    """How many of `count` mishaps stopped the job."""
    output, generator, stopped = folder / "out", random.Random(42), 0
    old_job, job = (partial(write, output, is_new) for is_new in (False, True))
    job()
    start = time.perf_counter()
    assert forked(job) == 0
    seconds, new = time.perf_counter() - start, contents(output)
    old_job()
    old, spare = contents(output), Path(tempfile.mkdtemp(dir=".")) / "old"
    assert old != new
    copy = shutil.copytree if output.is_dir() else shutil.copy
    copy(output, spare)
    for _ in range(count):
        stopped += mishap(job, generator, seconds, folder)
        assert (contents(output) or contents(folder / "out.work/old")) in (old, new), "the output is not whole"
        job()
        assert contents(output) == new and os.listdir(folder) == ["out"], "the rerun differs, or left litter"  # noqa: PTH208
        shutil.rmtree(output) if output.is_dir() else output.unlink()
        copy(spare, output)
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return {"tried": count, "stopped": stopped}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small-disk", type=Path, required=True)
    parser.add_argument("--moments", type=int, default=50)
    options, same = parser.parse_args(), {"force": True, "threads": 1}
    small = options.small_disk.resolve()
    assert shutil.disk_usage(small).total <= 100e6 and not any(small.iterdir())
    torch.set_num_threads(1)  # thread pools do not survive a fork
    commands = {
        "quantize": lambda output, is_new: roleq_cli.quantize("m", output, planes=1 + is_new, **same),
        "unpack": lambda output, is_new: roleq_cli.unpack(
            "m.roleq", output, dtype=("float16", "float32")[is_new], **same
        ),
        "export": lambda output, is_new: roleq_cli.export("m.roleq", output, type=("tq1_0", "tq2_0")[is_new], **same),
        "convert": lambda output, is_new: convert("m", output, recipe=BEST, seed=int(is_new), **same),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        roleq_cli.quantize(save_tiny_model(Path("m"), num_key_value_heads=4), threads=1)
        Path("outputs").mkdir()
        figures = {
            name: {
                "kills": trial(write, kill, Path("outputs"), options.moments),
                "full_disks": trial(write, fill_disk, small, options.moments // 5),
            }
            for name, write in commands.items()
        }
    record("interruptions", figures, seeds=[42])


if __name__ == "__main__":
    main()
