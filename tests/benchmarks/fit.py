"""The fit and packing of one matrix in memory, beside a fit by torch.sort that does not even pack."""

import argparse
import timeit
from functools import partial

import torch

from roleq_cli import fit
from tests.benchmarks.harness import record, target


def sorted_fit(weights, role):
    units = weights if role == "reader" else weights.T
    falling = units.abs().sort(dim=1, descending=True).values
    sums = falling.cumsum(dim=1, dtype=torch.float64)
    last = (sums**2 / torch.arange(1, units.shape[1] + 1, device=units.device)).argmax(dim=1, keepdim=True)
    codes = units.sign().to(torch.int8) * (units.abs() >= falling.gather(1, last))
    return codes, (sums.gather(1, last) / (last + 1)).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, figures = parser.parse_args().device, {}
    torch.manual_seed(42)
    for dtype, wanted in (("bfloat16", 50), ("float16", 50), ("float32", 20)):
        for role, shape in (("reader", (8192, 2048)), ("writer", (2048, 8192))):
            weights = (torch.randn(shape) * 0.02).to(device, getattr(torch, dtype))
            ours = min(timeit.repeat(partial(fit, weights, role), number=1, repeat=20))
            theirs = min(timeit.repeat(partial(sorted_fit, weights, role), number=1, repeat=3))
            figures[f"{dtype} {role}"] = {
                "million weights a second": weights.numel() / ours / 1e6,
                "the same by torch.sort": weights.numel() / theirs / 1e6,
                "ratio": target(theirs / ours, at_least=wanted),
            }
    weights = torch.randn(2048, 4096).bfloat16()
    for planes in (2, 3, 4):
        ours = min(timeit.repeat(partial(fit, weights, "reader", planes=planes), number=1, repeat=3))
        figures[f"{planes} planes"] = {"million weights a second": weights.numel() / ours / 1e6}
    record(f"fit_{device.partition(':')[0]}", figures, seeds=[42], device=device)


if __name__ == "__main__":
    main()
