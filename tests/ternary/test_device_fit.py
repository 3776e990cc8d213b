import pytest
import torch

from roleq_cli import RoleqError, fit
from roleq_cli.ternary.device_fit import fit_on_device
from tests.devices import DEVICE, needs_a_gpu

pytest.importorskip("triton")


def hard_units(length):
    """Among them ties, zeros, several local optima, and sizes whose squares leave float32's range."""
    units = torch.randn(13, length)
    units[0], units[1], units[2], units[3, 1:] = 0, -1, units[2].round(), 0
    units[4, 0], units[5, :3] = 0.9 * length**0.5, 0.55 * length**0.5
    units[6], units[7], units[8] = units[6] ** 3, units[7] / units[8], torch.arange(1, length + 1) ** -0.5
    units[9], units[10] = 0, units[10].exp()
    units[9, :4] = torch.tensor([3.0, 1, -1, 1])[:length]  # one weight is as good as all four
    units[11], units[12] = units[11] * 1e30, units[12] * 1e-30
    return units


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize(("role", "length"), [("reader", 131), ("writer", 64), ("reader", 1), ("writer", 3000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_a_device_gives_the_bytes_that_the_cpu_does(use_triton, role, length, dtype):
    units = hard_units(length).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    weights = units if role == "reader" else units.T
    wanted = fit(weights, role)
    (plane,) = fit_on_device(weights.to(DEVICE), wanted.layout, use_triton).planes
    assert plane.payload.tobytes() == wanted.planes[0].payload.tobytes()
    assert plane.scale_keys.tobytes() == wanted.planes[0].scale_keys.tobytes()


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_noticed(use_triton, value):
    weights = torch.randn(3, 9)
    layout, weights[1, 4] = fit(weights, "reader").layout, value
    assert fit_on_device(weights.to(DEVICE), layout, use_triton) is None


@needs_a_gpu
@pytest.mark.parametrize("length", [12288, 28672, 40000])
def test_a_cuda_tensor_is_fitted_and_refused_like_any_other(length):
    weights = hard_units(length).bfloat16()
    assert (fit(weights.cuda(), "reader").dense() == fit(weights, "reader").dense()).all()
    weights[1, 4] = torch.nan
    with pytest.raises(RoleqError, match=r"NaN at \[1, 4\]"):
        fit(weights.cuda(), "reader")
