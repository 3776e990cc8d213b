"""What a conversion will take: memory, disk and time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from roleq_cli.conversion.blocks import BATCH_WINDOWS
from roleq_cli.conversion.budget import Budget, block_bits
from roleq_cli.conversion.network import Network
from roleq_cli.conversion.openings import OPENING_TOKENS
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.own_text import CACHE_BYTES, cache_bytes_per_token
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.rotation_learning import POOL_WEIGHTS, STEP_UNITS

_LIBRARY_BYTES = 900e6
_PASS_OPERATIONS = 400  # the elementwise work on one activation takes as long as so many float32 operations


@dataclass(frozen=True)
class Costs:
    """Estimates. Each worker needs `memory_bytes` on its device, and beside a GPU `host_bytes` in main memory."""

    memory_bytes: int
    host_bytes: int
    disk_bytes: int
    seconds: float
    file_bytes: int
    block_bits: float


def _operations_per_second(product: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> float:
    square, times = torch.ones((1024 if device.type == "cpu" else 8192,) * 2, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        product(square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(square) ** 3 / min(times)


@dataclass(frozen=True)
class _Counts:
    """The sizes that a conversion's costs follow from."""

    planes: float  # on average
    weights: int  # in the blocks
    end_weights: int
    used_weights: int  # by one token, which does not reach every expert
    activations: int  # that one token has at the matrices' inputs and outputs
    tokens: int
    feedback_tokens: int
    written_cache_bytes: int  # the keys and values of one window, or 0 if the text is given

    @staticmethod
    def of(plan: OutputPlan, bits: float, writes_text: bool, active_experts: int) -> _Counts:
        recipe, anatomy = plan.recipe, plan.original.anatomy
        branches = [branch for half in anatomy.halves for branch in half.branches[:active_experts]]
        used = [site for branch in branches for site in (*branch.readers, branch.writer)]
        return _Counts(
            planes=bits / 1.6,
            weights=anatomy.block_weights,
            end_weights=sum(math.prod(anatomy.shapes[name]) for name in anatomy.ends),
            used_weights=sum(site.weights for site in used),
            activations=sum(sum(site.shape) for site in used),
            tokens=(recipe.text_windows + recipe.held_out_windows) * recipe.window,
            feedback_tokens=recipe.split(recipe.text_windows + recipe.held_out_windows)[0] * recipe.window
            + OPENING_TOKENS * recipe.openings,
            written_cache_bytes=writes_text * cache_bytes_per_token(anatomy.halves) * recipe.window,
        )


def _seconds(plan: OutputPlan, counts: _Counts, arithmetic: Arithmetic, workers: int) -> float:
    """Counts of operations over this device's speed on one large product. Bare constants are measured seconds."""
    recipe, anatomy = plan.recipe, plan.original.anatomy
    width, window, vocabulary = anatomy.width, recipe.window, anatomy.shapes[anatomy.head][0]
    float32_rate = _operations_per_second(lambda square: square @ square, arithmetic.device)
    dense_rate = _operations_per_second(lambda square: arithmetic.product(square, square), arithmetic.device)
    trit_rate = max(dense_rate, 4 * float32_rate) if arithmetic.int8 else dense_rate

    # One token's forward pass.
    between_products = (_PASS_OPERATIONS * counts.activations + 2 * len(anatomy.halves) * window * width) / float32_rate
    teacher = 2 * counts.used_weights / dense_rate + between_products
    student = 2 * counts.used_weights * counts.planes / trit_rate + between_products
    head = vocabulary * (2 * width / dense_rate + 50 / float32_rate)

    hessians = 0.8 * teacher * (1 + recipe.drift_correction)
    shared = counts.tokens * teacher + counts.feedback_tokens * (student + hessians)
    if counts.written_cache_bytes:
        shared += counts.tokens * (teacher + head + 4 * counts.written_cache_bytes / float32_rate)
    if _measures_sensitivity(plan):
        shared += recipe.ranking_windows * window * (4.5 * teacher + 2 * head)
    if recipe.runs(Stage.DISTILLATION):
        passes = 3 if arithmetic.frugal else 2
        shared += recipe.steps * recipe.step_windows * window * (passes * student + between_products + 3 * head)

    alone = (counts.weights * 6e-8 + counts.end_weights * 3e-8) / torch.get_num_threads()
    for site in anatomy.sites:
        (outputs, inputs), shaped = site.shape, plan.shapes_outputs(site)
        alone += (inputs**3 / 3 + 4 * outputs * inputs**2 + shaped * outputs**2 * (outputs / 3 + inputs)) / float32_rate
        alone += inputs * 6e-5
    if plan.rotates:
        shared += 2 * (counts.weights + counts.end_weights) * width / float32_rate
        alone += recipe.rotation_steps * 4 * width**2 * (STEP_UNITS / dense_rate + width / float32_rate)
    return shared / workers + alone


def _measures_sensitivity(plan: OutputPlan) -> bool:
    return plan.ranks_units or plan.recipe.feeds_back_on_both_sides


def _stream_bytes(plan: OutputPlan, counts: _Counts) -> int:
    """The teacher's and the student's streams, twice over while they are saved or loaded."""
    return 8 * plan.original.anatomy.width * (counts.tokens + counts.feedback_tokens)


def _memory_bytes(plan: OutputPlan, counts: _Counts, arithmetic: Arithmetic, workers: int) -> tuple[int, int]:
    """On the device and beside it: that of the hungriest stage, on top of what all stages hold."""
    recipe, anatomy, item = plan.recipe, plan.original.anatomy, plan.original.working_dtype.itemsize
    widest = max(anatomy.halves, key=lambda half: sum(branch.writer.shape[1] ** 2 for branch in half.branches))
    hidden, half_weights = widest.branches[0].writer.shape[1], sum(site.weights for site in widest.sites)
    hessians, batch = 4 * hidden**2 * (4 + len(widest.branches)), 24 * hidden * BATCH_WINDOWS * recipe.window
    cache = min(CACHE_BYTES, counts.written_cache_bytes * counts.tokens // recipe.window)
    # Bytes for each activation until the backward pass. Further planes make copies, to gather and to add up.
    kept = 3 * (1 + counts.planes) + 5 * recipe.runs(Stage.PLANES)
    student = counts.weights * counts.planes + kept * counts.activations * recipe.window
    if arithmetic.frugal:
        inputs = 4 * anatomy.width * recipe.window * len(anatomy.halves)
        student = counts.weights * counts.planes / 5 + inputs + 5 * half_weights * counts.planes + batch
    streams = (_stream_bytes(plan, counts) + 2 * hidden * counts.feedback_tokens) / workers
    moved = 0 if arithmetic.frugal else streams - _stream_bytes(plan, counts) / 2 / workers  # all but the saved copy
    stages = {  # what each computes on, and what it keeps in main memory
        "rotation": (12 * half_weights, 4 * min(counts.weights, POOL_WEIGHTS) + 8 * counts.end_weights),
        "writing": (item * counts.weights + cache if cache else 0, 0),
        "feedback": (hessians + batch + 16 * half_weights + moved, streams - moved),
        "distillation": (student + 4 * counts.end_weights, item * anatomy.width * counts.tokens),
    }
    held = _LIBRARY_BYTES + item * counts.end_weights
    if arithmetic.device.type == "cpu":
        return int(held + max(map(sum, stages.values()))), 0
    on_device, on_host = (int(held + max(side)) for side in zip(*stages.values(), strict=True))
    return on_device, on_host


def _disk_bytes(plan: OutputPlan, counts: _Counts, file_bytes: int) -> int:
    anatomy, recipe = plan.original.anatomy, plan.recipe
    floats = counts.weights + counts.end_weights + anatomy.width * counts.tokens
    floats += sum(site.shape[0] ** 2 for site in anatomy.sites if plan.shapes_outputs(site))
    entering = (
        _measures_sensitivity(plan) * len(anatomy.halves) * recipe.ranking_windows * recipe.window * anatomy.width
    )
    item = plan.original.working_dtype.itemsize
    return item * floats + max(item * entering, _stream_bytes(plan, counts) + 2 * file_bytes)


def estimate(plan: OutputPlan, budget: Budget, network: Network, writes_text: bool, workers: int) -> Costs:
    bits, one_plane, arithmetic = budget.expected_bits(plan), plan.full(1), network.arithmetic
    counts = _Counts.of(plan, bits, writes_text, getattr(network.config, "num_experts_per_tok", 1))
    further_bits = max(bits - block_bits(plan, one_plane), 0)
    file_bytes = plan.planned_header(one_plane).file_bytes + int(further_bits * counts.weights / 8)
    memory, seconds = _memory_bytes(plan, counts, arithmetic, workers), _seconds(plan, counts, arithmetic, workers)
    return Costs(*memory, _disk_bytes(plan, counts, file_bytes), seconds, file_bytes, bits)
