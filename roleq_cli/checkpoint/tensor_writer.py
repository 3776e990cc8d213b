"""Streaming tensors into a safetensors file."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from roleq_cli.checkpoint.headers import place
from roleq_cli.checkpoint.tensors import TensorSpec

_SYNC_BYTES = 32 << 20


class TensorWriter:
    """Takes each tensor's bytes in order, but the tensors in any order, and the header last."""

    def __init__(self, path: Path, specs: Iterable[TensorSpec], header_bytes: int) -> None:
        places = place(specs)
        self._next = {name: header_bytes + start for name, (_, start, _) in places.items()}
        self._ends = {name: header_bytes + end for name, (_, _, end) in places.items()}
        self._header_bytes = header_bytes
        self._file = path.open("wb")
        self._syncer = ThreadPoolExecutor(1)
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._syncer.shutdown()
        self._file.close()

    def append(self, name: str, data: np.ndarray) -> None:
        self._file.seek(self._next[name])
        self._file.write(np.ascontiguousarray(data).data)
        self._next[name] += data.nbytes
        self._unsynced += data.nbytes
        # Let the disk work while we do, so that the last sync has little left.
        if self._unsynced >= _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self._finish_sync()
            self._syncing, self._unsynced = self._syncer.submit(os.fsync, self._file.fileno()), 0

    def _finish_sync(self) -> None:
        if self._syncing is not None:
            self._syncing.result()  # the system reports a failed write only once

    def finish(self, header: bytes) -> None:
        if self._next != self._ends or len(header) != self._header_bytes:
            raise AssertionError("what was written differs from the plan")
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()
        self._finish_sync()
