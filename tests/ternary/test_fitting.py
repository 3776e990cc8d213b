import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from roleq_cli import RoleqError, fit
from roleq_cli.ternary import weights as streaming
from roleq_cli.ternary.definition import plain_fit
from tests.oracles import brute_force_losses, relative_error, threshold_rule_losses

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
WIDER = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
VALUES = st.one_of(st.integers(-4, 4).map(float), st.floats(-1e3, 1e3).map(lambda value: round(value, 6)))
DRAWS = {
    "gaussian": lambda random, shape: random.standard_normal(shape),
    "heavy tails": lambda random, shape: random.standard_cauchy(shape).clip(-200, 200),
    "several peaks": lambda random, shape: (
        random.normal(1, 0.02, shape) * random.choice([1, -4, 16], shape, p=[0.9, 0.093, 0.007])
    ),
    "small integers": lambda random, shape: random.integers(-3, 4, shape) * 1.0,
    "sparse": lambda random, shape: random.integers(-5, 6, shape) * (random.random(shape) < 0.1) * 1.0,
}


def losses(units, **options):
    return ((fit(units, "reader", **options).dense() - units) ** 2).sum(axis=1)


def gains(units, codes):
    return (units * codes).sum(axis=1) ** 2 / np.maximum(np.count_nonzero(codes, axis=1), 1)


def assert_codes_are_the_definitions(units, codes):
    expected = plain_fit(units)[0]
    np.testing.assert_allclose(gains(units, codes), gains(units, expected), rtol=1e-10)
    if (units == units.round()).all():  # sums are exact, so even ties must go to the shortest prefix
        assert (codes == expected).all()


@pytest.mark.parametrize("seed", [42, 43, 44])
@pytest.mark.parametrize("length", [4, 5])
def test_fit_has_the_least_error_of_all_codes(seed, length):
    units = np.random.default_rng(seed).standard_normal((300, length))
    trits, scales = plain_fit(units)
    np.testing.assert_allclose(losses(units), brute_force_losses(units), atol=1e-12)
    np.testing.assert_allclose(((units - trits * scales[:, None]) ** 2).sum(1), brute_force_losses(units), atol=1e-12)


@given(arrays(float, st.tuples(st.just(3), st.integers(1, 5)), elements=VALUES))
def test_any_short_unit_gets_the_brute_force_optimum(units):
    np.testing.assert_allclose(losses(units), brute_force_losses(units), atol=1e-12 * (units**2).sum())


@given(arrays(float, st.tuples(st.just(3), st.integers(1, 200)), elements=VALUES))
def test_fit_is_never_worse_than_the_threshold_rule(units):
    assert (losses(units) <= threshold_rule_losses(units) + 1e-12 * (units**2).sum(axis=1)).all()


@pytest.mark.parametrize("dtype", WIDER + FLOAT8)
@pytest.mark.parametrize("draw", DRAWS)
def test_tuned_fit_gives_the_definitions_codes(dtype, draw):
    random = np.random.default_rng(42)
    for shape in [(200, 3), (100, 17), (40, 576), (9, 5000)]:
        weights = torch.tensor(DRAWS[draw](random, shape)).to(dtype)
        reader, writer = fit(weights, "reader"), fit(weights.T, "writer")
        assert_codes_are_the_definitions(weights.double().numpy(), reader.codes())
        assert (reader.dense() == writer.dense().T).all()


@given(arrays(np.uint16, (4, 40), elements=st.integers(0, 0x7BFF)), st.sampled_from([torch.float16, torch.bfloat16]))
def test_any_finite_bits_give_the_definitions_codes(bits, dtype):
    weights = torch.from_numpy(bits.view(np.int16)).view(dtype)
    units, codes = weights.double().numpy(), fit(weights, "reader").codes()
    np.testing.assert_allclose(gains(units, codes), gains(units, plain_fit(units)[0]), rtol=1e-10)


@pytest.mark.parametrize("dtype", WIDER)
def test_among_equal_optima_the_shortest_prefix_wins(dtype):
    assert fit(torch.tensor([[1, -3, 1, 1]], dtype=dtype), "reader").codes().tolist() == [[0, -1, 0, 0]]


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_a_unit_whose_prefixes_all_nearly_tie_is_still_exact(dtype):
    units = (np.diff(np.sqrt(np.arange(200_001.0)))[None] * np.random.default_rng(1).normal(1, 1e-7, 200_000)).astype(
        dtype
    )
    assert_codes_are_the_definitions(units.astype(float), fit(units, "reader").codes())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_scales_are_means_rounded_to_nearest_in_the_sources_type(dtype):
    weights = torch.randn(500, 33).to(dtype)
    means = plain_fit(weights.double().numpy())[1]
    scales = fit(weights, "reader").scales()
    assert (np.abs(scales - means) <= np.abs(torch.tensor(means).to(dtype).double().numpy() - means)).all()


@pytest.mark.parametrize("planes", [1, 2])
def test_zero_units_get_zero_scales_and_codes(planes):
    matrix = fit(np.array([[0.0, -0.0, 0.0], [1.0, -0.0, 1.0]], np.float32), "reader", planes=planes)
    assert matrix.scales().tolist() == [0, 1]
    assert matrix.codes().tolist() == [[0, 0, 0], [1, 0, 1]]
    assert matrix.dense().tolist() == [[0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [
        (torch.float32, -100),
        (torch.float32, -149),
        (torch.float32, 121),
        (torch.float16, -24),
        (torch.float16, 9),
        (torch.bfloat16, -133),
        (torch.bfloat16, 121),
        (torch.float64, 664),
        (torch.float64, 1017),
        (torch.float64, -1074),
    ],
)
def test_tiny_and_huge_values_give_the_codes_of_the_rescaled_vector(dtype, exponent):
    units = np.random.default_rng(42).integers(-127, 128, (20, 300)) * 1.0
    matrix = fit(torch.tensor(np.ldexp(units, exponent)).to(dtype), "reader")
    assert (matrix.codes() == plain_fit(units)[0]).all()
    np.testing.assert_allclose(np.ldexp(matrix.scales().astype(float), -exponent), plain_fit(units)[1], atol=0.51)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_equal_magnitudes_outliers_and_extreme_lengths_are_exact(dtype):
    outlier = torch.randn(1, 1000)
    outlier[0, 5] = 1e4
    for weights in (torch.randn(2, 99).sign(), outlier, torch.randn(6, 1), torch.randn(2, 1_000_000)):
        weights = weights.to(dtype)
        assert_codes_are_the_definitions(weights.double().numpy(), fit(weights, "reader").codes())


@pytest.mark.parametrize(("planes", "limit"), [(2, 0.033), (3, 0.0055), (4, 0.001)])
@pytest.mark.parametrize("seed", [42, 43, 44])
def test_joint_planes_come_near_the_best_grid_on_gaussian_units(planes, limit, seed):
    units = torch.tensor(np.random.default_rng(seed).standard_normal((32, 4096))).bfloat16()
    assert relative_error(units.double().numpy(), fit(units, "reader", planes=planes).dense()) <= limit


@given(arrays(float, st.tuples(st.just(3), st.integers(1, 80)), elements=VALUES), st.integers(2, 4))
def test_joint_planes_are_never_worse_than_one_after_another(units, planes):
    left = units
    for _ in range(planes):
        trits, scales = plain_fit(left)
        left = left - trits * scales[:, None]
    assert (losses(units, planes=planes) <= (left**2).sum(axis=1) + 1e-12 * (units**2).sum(axis=1)).all()


@pytest.mark.parametrize("planes", [1, 3])
@pytest.mark.parametrize("role", ["reader", "writer"])
def test_bands_strips_and_threads_do_not_change_the_result(monkeypatch, role, planes):
    weights = torch.randn(523, 611).bfloat16()
    whole = fit(weights, role, planes=planes, threads=1)
    threaded = fit(weights, role, planes=planes, threads=3)
    monkeypatch.setattr(streaming, "BAND_BYTES", 30_000)
    monkeypatch.setattr(streaming, "STRIP_BYTES", 70_000)
    for other in (threaded, fit(weights, role, planes=planes)):
        for ours, theirs in zip(other.planes, whole.planes, strict=True):
            assert ours.payload.tobytes() == theirs.payload.tobytes()
            assert ours.scale_keys.tobytes() == theirs.scale_keys.tobytes()


def test_arrays_of_any_layout_and_parameters_are_read_alike():
    weights = np.random.default_rng(1).standard_normal((9, 14)).astype(np.float32)
    expected = plain_fit(weights)[0]
    parameter = torch.nn.Parameter(torch.tensor(weights))
    for same in (np.asfortranarray(weights), weights.astype(">f4"), weights.repeat(2, 1)[:, ::2], parameter):
        assert (fit(same, "READER").codes() == expected).all()


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (np.array([[1, 2], [3, np.nan]]), {}, r"NaN at \[1, 1\]"),
        (np.array([[1, -np.inf]], np.float16), {"planes": 2}, r"infinity at \[0, 1\]"),
        (torch.tensor([[1, torch.nan]]).to(torch.float8_e4m3fn), {}, r"NaN at \[0, 1\]"),
        (np.array([[1e6]]), {"scale_dtype": "float16"}, "too large for float16"),
        (np.array([[1e6, 3e5]]), {"scale_dtype": "float16", "planes": 2}, "too large for float16"),
        (np.array([[1e-30]]), {"scale_dtype": torch.float16}, "too small for float16"),
        (np.ones(3), {}, "2-D"),
        (np.ones((0, 3)), {}, "non-empty"),
        (np.ones((2, 3), int), {}, "floating-point"),
        (np.ones((2, 3)), {"planes": 0}, "from 1 to 4"),
    ],
)
def test_what_cannot_be_fitted_is_refused(weights, options, cause):
    with pytest.raises(RoleqError, match=cause):
        fit(weights, "reader", **options)


@pytest.mark.parametrize(("role", "scale_bytes", "bits"), [("reader", 56, 7.48052), ("writer", 88, 10.80519)])
def test_a_7_by_11_float64_matrix_takes_the_stated_bits(role, scale_bytes, bits):
    matrix = fit(np.random.default_rng(42).standard_normal((7, 11)), role)
    assert (matrix.bits.payload_bytes, matrix.bits.scale_bytes, matrix.bits.padding_trits) == (16, scale_bytes, 3)
    assert (matrix.planes[0].payload.nbytes, matrix.planes[0].scale_keys.nbytes) == (16, scale_bytes)
    assert round(matrix.bits.bits_per_weight, 5) == bits
