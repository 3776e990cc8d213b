"""The operations in a whole conversion's matrix products over its seconds, beside one large float32 product.

Counting slows the conversion, and attention and factorisations are not counted, so the figure is a lower bound.
"""

import argparse
import tempfile
import time
import timeit
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import roleq_cli
from tests.benchmarks.conversion import SMALL
from tests.benchmarks.harness import record, target

PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "_int_mm")


class Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in PRODUCTS:
            left, right = arguments[-2:]
            self.operations += 2 * left.numel() * right.shape[-1]
        return function(*arguments, **options or {})


def float32_rate():
    square = torch.randn(2048, 2048)
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="c4-sample.txt")
    text, before, start = parser.parse_args().text, float32_rate(), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, Counter() as counter:
        roleq_cli.convert(SMALL, Path(scratch) / "m", effort="quick", calibration=text)
    seconds, large = time.perf_counter() - start, max(before, float32_rate())
    figures = {"seconds": seconds, "GFLOPS": counter.operations / seconds / 1e9, "of a large product": large / 1e9}
    record("product_rate", figures | {"share": target(counter.operations / seconds / large, at_least=0.7)}, seeds=[42])


if __name__ == "__main__":
    main()
