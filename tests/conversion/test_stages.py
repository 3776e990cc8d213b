from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import roleq_cli
from roleq_cli.conversion import grid
from roleq_cli.conversion.codes import Codes
from roleq_cli.conversion.embeddings import load_packed_ends
from roleq_cli.conversion.feedback import Curvature, round_matrix
from roleq_cli.conversion.hessians import Hessian
from roleq_cli.conversion.layers import Ternary
from roleq_cli.conversion.orthogonal import descend, random_orthogonal
from roleq_cli.conversion.pipeline import run_stages
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import Ranking, Stage
from roleq_cli.conversion.refit import refit_rows
from roleq_cli.conversion.rotation import rotate
from roleq_cli.conversion.saving import save_model
from roleq_cli.conversion.sensitivity import measure_sensitivity, output_hessian
from roleq_cli.ternary.definition import plain_fit
from roleq_cli.ternary.hadamard import sylvester
from roleq_cli.ternary.roles import Axis
from tests.conversions import ALONE, BEST, EXACT, PAPER, float32_job, logits_of
from tests.tiny_models import FAMILIES, relative_difference, save_tiny_model, some_tokens, stock_logits

VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("mixtral", {"saving": {"save_original_format": False}}),
    ("llama", {"hidden_size": 60, "intermediate_size": 107, "head_dim": 10, "tie_word_embeddings": False}),
]


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_rotation_alone_leaves_the_logits_unchanged(tmp_path, family, options):
    job, _ = float32_job(save_tiny_model(tmp_path / "m", family, **options))
    anatomy = job.original.anatomy
    weights = rotate(job).weights(*anatomy.halves)
    with job.network.holding(weights):
        assert relative_difference(logits_of(job.network, some_tokens()), stock_logits("m", some_tokens())) < 1e-4
    writers = [branch.writer for half in anatomy.halves for branch in half.branches]
    assert all(relative_difference(weights[site], job.original.matrix(site)) > 0.5 for site in writers)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
@pytest.mark.parametrize("recipe", [PAPER, BEST], ids=["paper", "best"])
def test_the_unpacked_model_is_the_student(tmp_path, family, options, recipe):
    job, budget = float32_job(save_tiny_model(tmp_path / "m", family, **options), recipe, bits=3.4)
    student = run_stages(job, budget, some_tokens(20), None)
    load_packed_ends(job, student.ends, torch.float32)
    Path("out").mkdir()
    save_model(job, student.ends, Path("out"))
    assert roleq_cli.verify("out").faults == ()
    unpacked = stock_logits(roleq_cli.unpack("out", dtype="float32").output, some_tokens())
    assert relative_difference(unpacked, logits_of(job.network, some_tokens())) < 1e-3
    assert relative_difference(unpacked, stock_logits("m", some_tokens())) < 0.6  # unrelated logits differ by 1.4


def test_learning_finds_the_rotation_that_evens_the_magnitudes():
    generator = torch.Generator().manual_seed(1)
    points = torch.randn(2000, 8, generator=generator).sign() @ random_orthogonal(8, 8, generator=generator)
    rotation = descend(torch.eye(8), lambda r: (points @ r).T @ (points @ r) ** 3, 200, 0.1)
    assert float(((points @ rotation) ** 4).mean()) < 1.02
    torch.testing.assert_close(rotation.T @ rotation, torch.eye(8), atol=1e-6, rtol=0)


def problem(rows=23, columns=300):
    inputs = torch.randn(4 * columns, columns, dtype=torch.float64) * (1 + torch.rand(columns))
    inputs += 0.3 * inputs.roll(1, 1)
    return torch.randn(rows, columns, dtype=torch.float64), inputs.T @ inputs


def column_by_column(weight, hessian, axis):
    """Optimal brain quantization, with the inverse of what is left of H taken anew for each column."""
    weight, hessian = weight.numpy().copy(), hessian.numpy()
    trits, row_scales = np.zeros(weight.shape), plain_fit(weight)[1]
    order = np.argsort(-np.diag(hessian))
    for place, column in enumerate(order):
        if axis is Axis.ROW:
            trits[:, column], scale = np.clip(np.round(weight[:, column] / row_scales), -1, 1), row_scales
        else:
            (trits[:, column],), scale = plain_fit(weight[None, :, column])
        left = order[place:]
        inverse = np.linalg.inv(hessian[np.ix_(left, left)])
        weight[:, left] -= np.outer(weight[:, column] - trits[:, column] * scale, inverse[0] / inverse[0, 0])
    return trits


def depths_of(weight, axis, planes=1):
    return torch.full(axis.units_and_length(weight.shape)[:1], planes)


@pytest.mark.parametrize("axis", Axis)
def test_error_feedback_gives_the_codes_of_the_plain_version(axis):
    weight, hessian = problem()
    rounding = round_matrix(weight, Curvature.of(hessian.clone(), 0), axis, depths_of(weight, axis))
    assert (rounding.trits[0].numpy() == column_by_column(weight, hessian, axis)).all()


@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize("planes", [1, 2, 3])
def test_with_the_identity_error_feedback_is_the_data_free_fit(axis, planes):
    weight, _ = problem(200, 150)
    identity = Curvature.of(torch.eye(150, dtype=torch.float64), 0.01)
    rounding = round_matrix(weight, identity, axis, depths_of(weight, axis, planes))
    expected = roleq_cli.fit(weight, "reader", axis=axis.value, planes=planes)
    for plane in range(planes):
        assert (rounding.trits[plane].numpy() == expected.codes(plane)).all()
        assert (rounding.scales[plane].numpy() == expected.scales(plane)).all()


def dense_of(rounding, axis):
    by_unit = rounding.trits if axis is Axis.ROW else rounding.trits.mT
    units = (by_unit * rounding.scales[..., None]).sum(0) * rounding.cross
    return units if axis is Axis.ROW else units.T


@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize("both_sides", [True, False])
def test_feedback_on_both_sides_is_optimal_brain_quantization_of_the_whole_matrix(axis, both_sides, monkeypatch):
    monkeypatch.setattr(grid, "TILE", 4)
    (weight, of_inputs), (_, of_outputs) = problem(18, 11), problem(1, 18)
    depths = torch.randint(1, 5, axis.units_and_length(weight.shape)[:1])
    inputs, outputs = Curvature.of(of_inputs.float(), 0), Curvature.of(of_outputs.float(), 0) if both_sides else None
    rounding = grid.round_to_grid(weight.float(), inputs, outputs, axis, depths, True)

    steps = torch.outer(rounding.scales[depths - 1, torch.arange(len(depths))], rounding.cross)
    highest = ((3**depths - 1) // 2)[:, None].expand(steps.shape)
    steps, highest = ((part.T if axis is Axis.ROW else part).flatten() for part in (steps, highest))
    whole = torch.kron(of_inputs.contiguous(), of_outputs.contiguous() if both_sides else torch.eye(18))
    order = (inputs.order[:, None] * 18 + (outputs.order if both_sides else torch.arange(18))).flatten()
    values = weight.T.flatten().clone()
    for place, index in enumerate(order):
        left, level = order[place:], (values[index] / steps[index]).round().clamp(-highest[index], highest[index])
        inverse = torch.linalg.inv(whole[left[:, None], left])
        values[left] -= (values[index] - level * steps[index]) * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(dense_of(rounding, axis).double(), values.view(11, 18).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_the_even_grid_is_about_as_good_as_the_joint_fit_and_keeps_zeros(planes):
    weight = torch.randn(60, 2000)
    weight[3], weight[:, 5] = 0, 0
    ours = dense_of(grid.round_to_grid(weight, None, None, Axis.ROW, torch.full((60,), planes), True), Axis.ROW)
    joint = torch.from_numpy(roleq_cli.fit(weight, "reader", planes=planes).dense())
    assert (ours - weight).square().sum() < 1.15 * (joint - weight).square().sum()
    assert not ours[3].any() and not ours[:, 5].any()


def test_refitted_scales_solve_the_weighted_least_squares():
    weight, hessian = problem(6, 40)
    depths = torch.tensor([1, 2, 3, 1, 2, 3])
    rounding = round_matrix(weight, None, Axis.ROW, depths)
    rounding = replace(rounding, cross=torch.rand(40, dtype=torch.float64) + 0.5)
    scales, root = refit_rows(weight, hessian, rounding).scales, torch.linalg.cholesky(hessian)
    for row, depth in enumerate(depths):
        basis = (rounding.trits[:depth, row] * rounding.cross) @ root
        best = torch.linalg.lstsq(basis.T, (weight[row] @ root)[:, None]).solution[:, 0]
        torch.testing.assert_close(scales[:depth, row], best, atol=1e-5, rtol=0)


def summed(parts, arithmetic=EXACT, drifts=None):
    hessian = Hessian(parts[0].shape[1], arithmetic, drifts[0].shape[1] if drifts else 0)
    for index, part in enumerate(parts):
        hessian.add(part, drifts[index] if drifts else None)
    return hessian.finish(ALONE)


@pytest.mark.parametrize(("arithmetic", "tolerance"), [(EXACT, 1e-3), (Arithmetic(EXACT.device, int8=True), 3e-3)])
def test_the_hessian_is_the_inputs_gram_matrix(arithmetic, tolerance):
    inputs, drift = (torch.randn(900, 700) + 5) * torch.logspace(-3, 0, 700), torch.randn(900, 30) + 1
    hessian, sizes = summed(inputs.split(450), arithmetic, drift.split(450)), inputs.std(0) * 30
    assert ((hessian.matrix() - inputs.T @ inputs) / sizes.outer(sizes)).abs().max() < tolerance
    assert ((hessian.drift - inputs.T @ drift) / sizes[:, None] / 30).abs().max() < tolerance
    assert not hessian.is_singular


@pytest.mark.parametrize(("tokens", "width"), [(9, 1), (1, 20), (50, 513)])
def test_a_hessian_in_integers_is_right_with_a_single_row_or_column(tokens, width):
    inputs = torch.randn(tokens, width).sign()
    hessian = summed([inputs], Arithmetic(EXACT.device, int8=True))
    torch.testing.assert_close(hessian.matrix(), inputs.T @ inputs, atol=0.01 * tokens, rtol=0)


def test_no_token_dominates_a_hessian():
    inputs = torch.randn(900, 70)
    assert summed([torch.cat((inputs, 1e4 * inputs[:1]))]).matrix().trace() < 1.1 * inputs.square().sum()


@pytest.mark.parametrize("block", [0, 8])
def test_the_ridge_raises_each_channels_own_energy_before_the_hadamard(block):
    inputs = torch.randn(96, 24) * torch.logspace(-1, 0, 24)
    mixing = torch.block_diag(*[torch.from_numpy(sylvester(8)).float()] * 3) if block else torch.eye(24)
    expected = inputs.T @ inputs + 2 * 24 / 96 * inputs.square().sum(0).diag()
    torch.testing.assert_close(
        summed([inputs @ mixing]).matrix(2, block), mixing @ expected @ mixing, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize(
    ("arithmetic", "tolerance"),
    [(EXACT, 1e-5), (replace(EXACT, dtype=torch.bfloat16), 0.02), (Arithmetic(EXACT.device, int8=True), 0.03)],
)
def test_a_ternary_layer_and_its_gradients_are_those_of_the_dense_matrix(axis, arithmetic, tolerance):
    units, length = axis.units_and_length((24, 40))
    depths, trits = torch.randint(1, 4, (units,)), torch.randint(-1, 2, (3, 24, 40), dtype=torch.int8)
    used = depths > torch.arange(3)[:, None]
    scales, cross = ((torch.rand(shape) + 0.5).requires_grad_() for shape in ((3, units), (length,)))
    layer = Ternary(Codes.of_planes(axis, depths, trits, scales.detach(), cross.detach()), arithmetic)
    by_unit = (trits if axis is Axis.ROW else trits.mT) * (scales * used)[..., None] * cross
    inputs, slopes = torch.randn(30, 40, requires_grad=True), torch.randn(30, 24)
    outputs, expected = layer(inputs), inputs @ (by_unit.sum(0).T if axis is Axis.ROW else by_unit.sum(0))
    ours = torch.autograd.grad(outputs, (inputs, layer.log_scales, layer.log_cross), slopes)
    of_inputs, of_scales, of_cross = torch.autograd.grad(expected, (inputs, scales, cross), slopes)
    for got, wanted in zip(
        (outputs, *ours), (expected, of_inputs, (of_scales * scales)[used], of_cross * cross), strict=True
    ):
        assert relative_difference(got, wanted.detach()) < tolerance


def test_scores_are_the_fisher_weighted_errors_that_stock_transformers_gives(tmp_path):
    from transformers import AutoModelForCausalLM

    job, _ = float32_job(
        save_tiny_model(tmp_path / "m"),
        replace(BEST, ranking_windows=3, ranking=Ranking.FISHER, skipped=frozenset({Stage.ROTATION})),
    )
    tokens, path, seen = some_tokens(1), "model.layers.0.mlp.down_proj", {}
    ours = measure_sensitivity(job, rotate(job), tokens)[path]
    model = AutoModelForCausalLM.from_pretrained("m")
    module = model.get_submodule(path)
    module.register_forward_hook(lambda _, inputs, outputs: seen.update(inputs=inputs[0][0], outputs=outputs))
    (slopes,) = torch.autograd.grad(model(tokens, labels=tokens).loss * (tokens.numel() - 1), seen["outputs"])
    trits, scales = plain_fit(module.weight.detach().numpy().T)
    errors = (module.weight - torch.tensor(trits.T * scales)) ** 2
    per_token = slopes[0, :, :, None] * seen["inputs"][:, None, :]
    assert relative_difference(ours, (per_token.square().sum(0) * errors).sum(0).detach()) < 0.01
    weighted = (slopes[0] * seen["inputs"].norm(dim=1, keepdim=True)).detach()
    weighted *= (8 * weighted.norm(dim=1).median() / weighted.norm(dim=1, keepdim=True)).clamp(max=1)
    site = next(site for site in job.network.slots if site.path == path)
    ridge = BEST.ridge * weighted.shape[1] / len(weighted) * weighted.square().sum(0).diag()
    assert relative_difference(output_hessian(job, site), weighted.T @ weighted + ridge) < 0.01
