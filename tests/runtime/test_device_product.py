import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from roleq_cli.runtime import device_product
from roleq_cli.runtime.device_product import DeviceMatrix
from roleq_cli.runtime.storing import Entry, build_stores
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.triton_support import runs_triton
from roleq_cli.ternary.workers import Workers
from tests.devices import DEVICE
from tests.runtime.test_product import matrix_of
from tests.tiny_models import relative_difference


def on_device(matrix, use_triton):
    if use_triton:
        pytest.importorskip("triton")
    with Workers(1) as pool:
        (store,) = build_stores([[Entry(matrix.layout, lambda: matrix)]], pool)
    return DeviceMatrix(store, DEVICE, use_triton)


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (65, 21), (19, 1403)])
def test_the_integer_product_is_exact(use_triton, shape, monkeypatch):
    monkeypatch.setattr(device_product, "_TILE_WEIGHTS", 1)
    trits, inputs = torch.randint(-1, 2, (1, *shape), dtype=torch.int8), torch.randint(-127, 128, (2, shape[1])).float()
    ours = on_device(matrix_of(trits, torch.ones(1, shape[0])), use_triton).product(inputs.to(DEVICE))
    assert torch.equal(ours.cpu(), inputs @ trits[0].float().T)


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize(
    ("tokens", "dtype", "tolerance"), [(1, torch.float32, 1e-5), (2, torch.float16, 1e-3), (9, torch.bfloat16, 1e-2)]
)
def test_the_product_is_that_of_the_dense_matrix(use_triton, axis, tokens, dtype, tolerance):
    units, length = axis.units_and_length((37, 96))
    trits, depths = torch.randint(-1, 2, (3, 37, 96), dtype=torch.int8), torch.randint(1, 4, (units,))
    matrix = matrix_of(trits, torch.rand(3, units), axis, depths, torch.rand(length) + 0.5, hadamard=32)
    inputs = torch.randn(tokens, 96).to(dtype)
    ours = on_device(matrix, use_triton).product(inputs.to(DEVICE)).cpu()
    assert relative_difference(ours, inputs.float() @ torch.from_numpy(matrix.dense()).T) < tolerance


@pytest.mark.parametrize(
    "failure", [RuntimeError("Failed to find C compiler."), subprocess.CalledProcessError(1, "cc")]
)
def test_triton_is_not_used_where_it_cannot_build_its_driver(failure, monkeypatch):
    pytest.importorskip("triton")
    driver = Mock()
    monkeypatch.setattr("roleq_cli.ternary.triton_support.driver", driver)
    assert runs_triton.__wrapped__(torch.device("cuda"))
    driver.active.get_current_device.side_effect = failure
    assert not runs_triton.__wrapped__(torch.device("cuda"))


COMPILE = """
import triton
from roleq_cli.runtime.triton_product import _rows_product
kinds = ["*i32", "*bf16", "*fp32", "*fp32", "*fp32", "i32", *["constexpr"] * 4]
sizes = {"columns": 2048, "panel": 64, "height": 16, "at_once": 32}
source = triton.compiler.ASTSource(_rows_product, dict(zip(_rows_product.arg_names, kinds)), sizes)
assert triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_the_kernel_compiles_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
