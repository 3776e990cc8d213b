"""An unmodified llama.cpp as an oracle. LLAMA_CPP names its folder of programs, unless they are on the PATH."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def program(name):
    return shutil.which(name, path=os.environ.get("LLAMA_CPP"))


needs_llama_cpp = pytest.mark.skipif(
    not (program("llama-perplexity") or "LLAMA_CPP" in os.environ), reason="needs llama.cpp; set LLAMA_CPP"
)


def run_llama(name, model, *arguments, text=None):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "text").write_bytes((text or "").encode())
        command = [program(name), "-m", model, *arguments, *(() if text is None else ("-f", file))]
        done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def token_ids(model, text):
    return json.loads(run_llama("llama-tokenize", model, "--ids", "--no-escape", "--log-disable", text=text))


def log_chances(model, text, context, windows):
    """Its tokens [windows, context], and its log-probabilities at the positions from the middle to the last but one."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "logits"
        sizes = ("-c", context, "-b", context, "--chunks", windows, "-t", 2)
        run_llama("llama-perplexity", model, *sizes, "--save-all-logits", saved, text=text)
        data = saved.read_bytes()
    context, vocabulary, windows = np.frombuffer(data, np.int32, 3, 8).tolist()
    tokens = np.frombuffer(data, np.int32, windows * context, 20).reshape(windows, context)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(windows, -1)
    return tokens.astype(np.int64), rows["least"][..., None] + rows["step"][..., None] * rows["levels"][
        ..., :vocabulary
    ]
