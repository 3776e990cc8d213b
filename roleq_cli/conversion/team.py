"""The processes that share one conversion under torchrun. A lone process is a team of one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from roleq_cli.errors import RoleqError, one_line
from roleq_cli.runtime.devices import choose_device
from roleq_cli.ternary.workers import thread_count

_PATIENCE = timedelta(hours=6)  # the leader works alone at times, such as while it downloads


@contextmanager
def _in_touch(
    failure: str = "another worker has stopped or cannot be reached, and the same command resumes",
) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo's errors have no class of their own
        raise RoleqError(f"{failure}: {one_line(error)}") from error


@dataclass(frozen=True)
class Team:
    """Every worker must make the same calls in the same order. Worker 0 leads, and alone writes the output."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the workers on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[Items: Sequence | Tensor](self, items: Items) -> Items:
        """This worker's part."""
        return items[self.rank :: self.size]  # type: ignore[return-value]

    def owns(self, index: int) -> bool:
        return index % self.size == self.rank

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all workers. It may overwrite `tensor`."""
        if self.size == 1:
            return tensor
        total = tensor.to(self.device).contiguous()
        with _in_touch():
            distributed.all_reduce(total)
        return total.to(tensor.device)

    def total(self, number: float) -> float:
        return float(self.sum(torch.tensor([number], dtype=torch.float64)))

    def joined(self, vector: Tensor) -> Tensor:
        """All the workers' vectors, of any lengths, end to end."""
        lengths = self.sum(torch.tensor([len(vector) * self.owns(rank) for rank in range(self.size)])).tolist()
        whole = vector.new_zeros(sum(lengths))
        whole.split(lengths)[self.rank].copy_(vector)
        return self.sum(whole)

    def spread(self, tensor: Tensor, index: int) -> Tensor:
        """The tensor of the worker that owns `index`. The others give one of the same shape, to be overwritten."""
        if self.size == 1:
            return tensor
        own = tensor.to(self.device).contiguous()
        with _in_touch():
            distributed.broadcast(own, index % self.size)
        return own.to(tensor.device)

    def leader_says(self, answer: bool) -> bool:
        return bool(self.total(answer and self.leads))

    def wait(self) -> None:
        """Until all workers are here."""
        self.total(0)


@contextmanager
def join_team(device: str | None) -> Iterator[Team]:
    """Under torchrun, each worker takes the GPU of its local rank."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield Team(choose_device(device))
        return
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen := choose_device(f"cuda:{os.environ['LOCAL_RANK']}"))
    is_ours = not distributed.is_initialized()
    if is_ours:
        with _in_touch("the workers could not connect"):
            distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield Team(chosen, distributed.get_rank(), distributed.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"]))
    if is_ours:  # after a failure it could wait for workers that are gone
        distributed.destroy_process_group()


def worker_threads(team: Team, threads: int | None) -> int | None:
    """torchrun would leave each worker one thread, however many cores there are."""
    if threads is not None or team.size == 1:
        return threads
    return max(thread_count(None) // team.local_size, 1)
