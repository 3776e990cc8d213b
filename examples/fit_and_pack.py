"""roleq from Python: one matrix in memory, then a whole file."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import roleq_cli

torch.manual_seed(42)
weights = torch.randn(256, 1024).bfloat16()  # [out, in]; a NumPy array does as well

for planes in (1, 2, 3):
    matrix = roleq_cli.fit(weights, "writer", planes=planes)
    error = (torch.from_numpy(matrix.dense()) - weights).square().sum() / weights.float().square().sum()
    print(f"{planes} planes: {matrix.bits.bits_per_weight:.3f} bits per weight, error {error:.4f}")

with tempfile.TemporaryDirectory() as folder:
    source = Path(folder) / "weights.safetensors"
    save_file({"down": weights}, source)
    packed = roleq_cli.quantize(source, role="writer").output
    print("bytes:", roleq_cli.account(packed).file_bytes)
    print("sound:", roleq_cli.verify(packed, against=source).ok)
    print("unpacked to", roleq_cli.unpack(packed).output.name)
