import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from roleq_cli.conversion.codes import Codes
from roleq_cli.runtime.kernels import cpu
from roleq_cli.runtime.kernels.product import PRECISE_TERMS, USUAL_TERMS, multiply_one
from roleq_cli.runtime.kernels.store import new_room
from roleq_cli.runtime.packed_modules import PackedLinear, Workshop
from roleq_cli.runtime.storing import Entry, build_stores
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import Workers


def matrix_of(trits, scales, axis=Axis.ROW, depths=None, cross=None, hadamard=0, transposed=False):
    depths = torch.ones(scales.shape[1], dtype=torch.long) if depths is None else depths
    codes, shape = Codes.of_planes(axis, depths, trits, scales, cross), tuple(trits.shape[1:])
    units = tuple(len(covered) for covered in codes.covered())
    stored = shape[::-1] if transposed else shape
    return codes.matrix(
        Layout(stored, axis.flipped(transposed), FloatType.FLOAT16, units, cross is not None, hadamard, transposed)
    )


def product(matrix, inputs, terms=USUAL_TERMS, bias=None, workers=2):
    with Workers(1) as pool:
        (store,) = build_stores([[Entry(matrix.layout, lambda: matrix, matrix.layout.transposed, bias)]], pool)
    out = np.full((len(inputs), store.table[0, 0]), np.nan, np.float32)
    multiply_one(
        tuple(store), inputs.astype(np.float32), out, tuple(new_room(store.table, 1, terms, len(inputs), workers))
    )
    return out


@pytest.mark.parametrize("shape", [(1, 1), (3, 19), (65, 21), (130, 577), (17, 11_003)])
@pytest.mark.parametrize("tokens", [1, 4, 13])
def test_the_integer_product_is_exact(shape, tokens):
    trits = torch.randint(-1, 2, (1, *shape), dtype=torch.int8)
    trits[0, 0], trits[0, -1] = 1, -1
    most = cpu.LARGEST_INPUT
    inputs = np.random.default_rng(1).integers(-most, most + 1, (tokens, shape[1]))
    inputs[:, 0], inputs[0], inputs[-1] = most, most, -most  # steps of exactly one, and the largest sums
    assert (product(matrix_of(trits, torch.ones(1, shape[0])), inputs) == inputs @ trits[0].numpy().T).all()


@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hadamard", [0, 2, 16, 32])
def test_the_product_is_that_of_the_dense_matrix(axis, transposed, hadamard):
    units, length = axis.units_and_length((77, 96))
    trits, depths = torch.randint(-1, 2, (3, 77, 96), dtype=torch.int8), torch.randint(1, 4, (units,))
    matrix = matrix_of(trits, torch.rand(3, units), axis, depths, torch.rand(length) + 0.5, hadamard, transposed)
    random, dense = np.random.default_rng(1), matrix.dense().astype(float)
    inputs, bias = random.standard_normal((14, 96)), random.standard_normal(77).astype(np.float32)
    expected = inputs @ (dense if transposed else dense.T) + bias
    for terms, tolerance in ((PRECISE_TERMS, 1e-5), (USUAL_TERMS, 0.02)):
        assert np.linalg.norm(product(matrix, inputs, terms, bias) - expected) < tolerance * np.linalg.norm(expected)
    assert (product(matrix, inputs, workers=1) == product(matrix, inputs, workers=5)).all()


def test_the_first_token_of_each_sequence_is_rounded_finely():
    trits = torch.randint(-1, 2, (1, 40, 200), dtype=torch.int8)
    matrix, inputs = matrix_of(trits, torch.ones(1, 40)), torch.randn(3, 100, 200)
    with Workers(1) as pool:
        (store,) = build_stores([[Entry(matrix.layout, lambda: matrix)]], pool)
    workshop = Workshop([store])
    workshop.note_openings(None, (inputs,), {})
    errors = (PackedLinear(store, workshop)(inputs) - inputs @ trits[0].T.float()).norm(dim=-1)
    assert errors[:, 0].max() < errors[:, 1:].min() / 20


def test_extreme_activations_keep_their_precision():
    trits = torch.randint(-1, 2, (1, 40, 2000), dtype=torch.int8)
    trits[..., 7] = 0
    inputs = np.random.default_rng(1).standard_normal((8, 2000))
    inputs[0, 7], inputs[7, 7] = 300, -300  # one step for all would round nearly everything else to zero
    inputs[1] *= 1e-25
    inputs[2] *= 1e30
    inputs[3] = 0
    expected, got = inputs @ trits[0].numpy().T, product(matrix_of(trits, torch.ones(1, 40)), inputs)
    assert (np.linalg.norm(got - expected, axis=1) <= 0.02 * np.linalg.norm(expected, axis=1)).all()


VNNI = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
FEATURES = {
    "portable": ("generic", ""),
    "AVX2": ("haswell", "+avx,+avx2,+fma"),
    "AVX-512 VNNI": ("cascadelake", VNNI),
    "AVX-512 VNNI, paired": ("cascadelake", f"{VNNI},+sse4a"),
}
on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="not an x86 CPU")


@on_x86
@pytest.mark.parametrize("path", FEATURES)
def test_the_other_paths_pass_the_same_tests(path, request):
    if path == cpu.PATH or not (cpu.HAS_VNNI if "VNNI" in path else cpu.HAS_AVX2):
        pytest.skip(f"the {path} path is this CPU's own, or one that it lacks")
    name, features = FEATURES[path]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    check = f"from roleq_cli.runtime.kernels.cpu import PATH; assert PATH == {path!r}"
    subprocess.run([sys.executable, "-c", check], env=environment, check=True)
    # The two VNNI paths differ only in the product, and the decoder is slow to compile.
    files = [request.path] + [request.path.with_name("test_decoder.py")] * ("VNNI" not in path)
    chosen = "not paths and not compile and (product or (stock and mistral and not alternating))"
    tests = [*files, "-q", "--numprocesses=0", "-k", chosen]
    ran = subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


COMPILE = """
import numba
from roleq_cli.runtime.kernels import product
array = lambda kind, dimensions=1: numba.types.Array(kind, dimensions, "C")
codes, totals, inputs = (array(numba.uint8), numba.int64), array(numba.int32), array(numba.int8, 2)
for kernel, rest in ((product.packed_totals, [array(numba.int8)]), (product.tile_totals, [totals, inputs])):
    fresh = numba.njit((*codes, *rest, totals))(kernel.py_func)
    assert "vpdpbusd" in fresh.inspect_asm(fresh.signatures[0])
"""


@on_x86
@pytest.mark.parametrize("path", [path for path in FEATURES if "VNNI" in path])
def test_the_vnni_paths_compile_on_any_x86_cpu(path):
    name, features = FEATURES[path]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
