"""The saved state of a conversion, from which it resumes after a kill."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from roleq_cli.checkpoint.staging import sync
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Progress

Tensors = dict[str, Tensor]

SECONDS_BETWEEN_SAVES = 60.0


class Work:
    """Named sets of tensors, each of which is whole or absent. `identity` names the source and settings."""

    def __init__(self, folder: Path, identity: str, progress: Progress) -> None:
        self._folder = folder / identity
        if self._folder.exists():
            progress(Note("resuming from the work that an earlier run saved."))
        elif folder.exists():
            progress(Note("the saved work is for another source or other settings; starting afresh."))
            shutil.rmtree(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._last_save = time.monotonic()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def load(self, name: str) -> Tensors:
        try:
            return load_file(self._path(name))
        except SafetensorError as error:
            raise RoleqError(f"{self._path(name)}: is damaged ({error}); remove the work folder.") from None

    def save(self, name: str, tensors: Tensors) -> None:
        unfinished = self._path("unfinished")
        try:
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, unfinished)
        except SafetensorError as error:  # how the library reports a full disk
            raise RoleqError(f"{unfinished}: {error}.") from None
        sync(unfinished)
        unfinished.replace(self._path(name))

    def save_now_and_then(self, name: str, tensors: Callable[[], Tensors], *, last: bool) -> None:
        """Save a loop's state if it is the last, or if much would otherwise be lost."""
        if last or time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES:
            self.save(name, tensors())
            self._last_save = time.monotonic()

    def once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """The saved result, which is computed first if there is none."""
        if not self.has(name):
            self.save(name, compute())
        return self.load(name)
