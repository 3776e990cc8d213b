"""The fit against brute force and the plain definition for seeds 42 to 44, on the CPU or CUDA."""

import argparse

import numpy as np
import torch

from roleq_cli import fit
from roleq_cli.ternary.definition import plain_fit
from tests.benchmarks.harness import record, target
from tests.oracles import brute_force_losses

SEEDS = [42, 43, 44]


def check(seed, device):
    generator, figures = np.random.default_rng(seed), {}
    for length in (4, 5):
        units = generator.standard_normal((1000, length))
        losses = ((fit(torch.tensor(units, device=device), "reader").dense() - units) ** 2).sum(axis=1)
        figures[f"gap to brute force, length {length}"] = target(
            float(np.abs(losses - brute_force_losses(units)).max()), at_most=1e-12
        )
    weights = torch.tensor(generator.standard_t(3, (256, 4096)), device=device).bfloat16()
    reader, writer = fit(weights, "reader"), fit(weights.T, "writer")
    differing = int((reader.codes() != plain_fit(weights.double().cpu().numpy())[0]).sum())
    figures["codes that differ from the definition"] = target(differing, at_most=0)
    figures["writer minus transposed reader"] = target(float(abs(writer.dense().T - reader.dense()).max()), at_most=0)
    units = generator.standard_normal((64, 4096))
    for planes, limit in ((2, 0.033), (3, 0.0055)):
        fitted = fit(torch.tensor(units, device=device), "reader", planes=planes).dense()
        figures[f"error of {planes} planes"] = target(((fitted - units) ** 2).sum() / (units**2).sum(), at_most=limit)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    figures = {f"seed {seed}": check(seed, device) for seed in SEEDS}
    record(f"exactness_{device.partition(':')[0]}", figures, seeds=SEEDS, device=device)


if __name__ == "__main__":
    main()
