"""Choosing the device and the threads that torch runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from roleq_cli.errors import RoleqError
from roleq_cli.ternary.workers import thread_count


def choose_device(name: str | None) -> torch.device:
    """The named device; by default CUDA if there is one, else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (wanted := {"cuda": "cuda:0"}.get(name.lower(), name.lower())) not in devices:
        raise RoleqError(f"the device {name!r} is not available; this machine has {', '.join(devices)}.")
    return torch.device(wanted)


@contextmanager
def torch_job(threads: int | None) -> Iterator[None]:
    """Run on so many threads, and report a device that runs out of memory in one line."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if threads is None else thread_count(threads))
    try:
        yield
    except torch.OutOfMemoryError:
        raise RoleqError("the device ran out of memory; free some, or use --device cpu.") from None
    finally:
        torch.set_num_threads(before)
