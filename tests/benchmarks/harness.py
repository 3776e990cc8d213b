"""What the benchmarks share: timing whole processes, finding peers, and recording results."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from datetime import date
from importlib import metadata
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
ROLEQ = [sys.executable, "-m", "roleq_cli"]
LIBRARIES = ("numpy", "numba", "torch", "transformers", "safetensors")

# A child starts with its parent's peak memory, so a small process of its own starts and measures it.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[2:])
seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
with open(sys.argv[1], "w") as file:
    json.dump({"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mib": peak}, file)
sys.exit(code)
"""


def measure(*command, quiet=True):
    """A whole process's seconds and peak resident memory, with its standard output."""
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder) / "figures.json"
        done = subprocess.run(
            [sys.executable, "-c", _MEASURE, figures, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quiet else None,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr}")
        return json.loads(figures.read_text()), done.stdout


def median_run(*command, runs=3, before=lambda: None):
    """The median of `runs`, after one more that fills the caches."""
    results = []
    for _ in range(runs + 1):
        before()
        os.sync()
        results.append(measure(*command)[0])
    return {key: statistics.median(result[key] for result in results[1:]) for key in results[0]}


def peer(variable, program):
    """A peer's program, from the folder that an environment variable names."""
    if variable not in os.environ:
        print(f"{variable} is unset, so {program} is not run.", file=sys.stderr)
        return None
    return Path(os.environ[variable]) / program


def target(figure, *, at_most=None, at_least=None):
    if at_most is not None:
        return {"figure": figure, "at_most": at_most, "met": bool(figure <= at_most)}
    return {"figure": figure, "at_least": at_least, "met": bool(figure >= at_least)}


def _device(device):
    import torch

    if device != "cpu":
        return {"name": torch.cuda.get_device_name(device)}
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return {
        "name": binding.get_host_cpu_name(),
        "cores": os.cpu_count(),
        "features": [name for name in ("avx2", "avx512f", "avx512vnni", "avx512bf16", "neon") if features.get(name)],
    }


def commit():
    described = ["git", "-C", Path(__file__).parent, "describe", "--always"]
    return subprocess.run(described, capture_output=True, text=True).stdout.strip()


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def record(name, figures, *, seeds, device="cpu", at_commit=None):
    """Write and print results/NAME.json."""
    document = {
        "date": date.today().isoformat(),
        "commit": at_commit or commit(),
        "device": _device(device),
        "system": platform.system(),
        "versions": {"python": platform.python_version()} | {lib: metadata.version(lib) for lib in LIBRARIES},
        "seeds": seeds,
        "figures": _rounded(figures),
    }
    text = json.dumps(document, indent=1)
    (RESULTS / f"{name}.json").parent.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
