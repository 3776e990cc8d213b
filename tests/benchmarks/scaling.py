"""Time and memory on unusual checkpoints of random bfloat16 weights. Needs 45 GB of free disk."""

import tempfile
from pathlib import Path

import numpy as np

from roleq_cli.checkpoint.headers import raw_header
from roleq_cli.checkpoint.tensors import TensorSpec
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.keys import keys_of
from tests.benchmarks.harness import ROLEQ, measure, record

CASES = {
    "one huge reader": ([(32768, 32768)], "reader"),
    "one huge writer": ([(32768, 32768)], "writer"),
    "20,000 small matrices": ([(64, 64)] * 20_000, "writer"),
    "ten times the usual size": ([(8192, 8192)] * 256, "writer"),
}
LARGEST_UNPACKED = 1e10


def write_checkpoint(path, shapes):
    specs = [TensorSpec(f"layers.{i}.weight", "BF16", shape) for i, shape in enumerate(shapes)]
    noise = keys_of(np.random.default_rng(42).standard_normal(10_000_019, np.float32), FloatType.BFLOAT16)
    weights = sum(spec.elements for spec in specs)
    with path.open("wb") as file:
        file.write(raw_header(specs, None))
        for start in range(0, weights, len(noise)):
            file.write(noise[: weights - start].data)
    return weights


def main():
    figures = {}
    for case, (shapes, role) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            source, packed = Path(scratch) / "w.safetensors", Path(scratch) / "w.roleq.safetensors"
            weights = write_checkpoint(source, shapes)
            jobs = {
                "quantize": ("quantize", source, "--role", role),
                "account": ("account", packed),
                "verify": ("verify", packed),
            }
            if 2 * weights < LARGEST_UNPACKED:
                jobs |= {"verify --against": ("verify", packed, "--against", source), "unpack": ("unpack", packed)}
            figures[case] = {"source_bytes": 2 * weights} | {job: measure(*ROLEQ, *jobs[job])[0] for job in jobs}
    record("scaling", figures, seeds=[42])


if __name__ == "__main__":
    main()
