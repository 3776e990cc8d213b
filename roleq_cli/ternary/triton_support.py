"""Whether Triton's kernels can run. Each has a plain torch path beside it."""

from functools import cache
from subprocess import CalledProcessError

import torch
lazy from triton.runtime import driver


@cache
def runs_triton(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        driver.active.get_current_device()  # builds the driver, which takes a C compiler and Python's headers
    except ImportError, RuntimeError, CalledProcessError:
        return False
    return True
