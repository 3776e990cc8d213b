"""The saved state of a conversion, from which it resumes after a kill. All workers share the one folder."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from roleq_cli.checkpoint.staging import sync
from roleq_cli.conversion.team import Team
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Progress

Tensors = dict[str, Tensor]

SECONDS_BETWEEN_SAVES = 60.0


class Work:
    """Named sets of tensors, each of which is whole or absent. `identity` names the source and settings."""

    def __init__(self, folder: Path, identity: str, team: Team, progress: Progress) -> None:
        self._folder, self._team = folder / identity, team
        if team.leads:
            if self._folder.exists():
                progress(Note("resuming from the work that an earlier run saved."))
            elif folder.exists():
                progress(Note("the saved work is for another source or other settings; starting afresh."))
                shutil.rmtree(folder)
            self._folder.mkdir(parents=True, exist_ok=True)
        team.wait()
        if team.total(not self._folder.exists()):
            raise RoleqError(f"{folder}: all workers must see this one folder, and have the same model and settings.")
        self._last_save = time.monotonic()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        """Every worker asks, and all get the same answer."""
        return self._team.leader_says(self._path(name).exists())

    def load(self, name: str) -> Tensors:
        try:
            return load_file(self._path(name))
        except SafetensorError as error:
            raise RoleqError(f"{self._path(name)}: is damaged ({error}); remove the work folder.") from None

    def save(self, name: str, tensors: Tensors) -> None:
        """By one worker."""
        unfinished = self._path(f"unfinished.{self._team.rank}")
        try:
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, unfinished)
        except SafetensorError as error:  # how the library reports a full disk
            raise RoleqError(f"{unfinished}: {error}.") from None
        sync(unfinished)
        unfinished.replace(self._path(name))

    def discard(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def save_common(self, name: str, tensors: Tensors) -> None:
        """For what all workers have alike."""
        if self._team.leads:
            self.save(name, tensors)
        self._team.wait()

    def save_parts(self, name: str, version: int, tensors: Tensors) -> None:
        """For what each worker has its own of. The new version counts only when all have saved it."""
        own = self._path(f"{name}.{self._team.rank}.{version}")
        self.save(own.stem, tensors)
        self._team.wait()
        self.save_common(name, {"version": torch.tensor(version)})
        for older in set(self._folder.glob(f"{name}.{self._team.rank}.*")) - {own}:
            older.unlink()

    def load_part(self, name: str, rank: int) -> Tensors:
        return self.load(f"{name}.{rank}.{int(self.load(name)['version'])}")

    def is_time_to_save(self) -> bool:
        """Whether a kill would lose much of a loop's work."""
        if is_due := self._team.leader_says(time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES):
            self._last_save = time.monotonic()
        return is_due

    def share_out(self, jobs: Mapping[str, Callable[[], Tensors]], each_done: Callable[[int], object] = int) -> None:
        """Have the workers compute those results that are not saved yet."""
        for index, (name, compute) in enumerate(jobs.items()):
            if self._team.owns(index) and not self._path(name).exists():
                self.save(name, compute())
            each_done(1)
        self._team.wait()

    def once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """The saved result, which the leader computes first if there is none."""
        self.share_out({name: compute})
        return self.load(name)
