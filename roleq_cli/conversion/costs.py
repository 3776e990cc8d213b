"""What a conversion will take: memory, disk and time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from roleq_cli.conversion.blocks import BATCH_TOKENS
from roleq_cli.conversion.budget import Budget, block_bits
from roleq_cli.conversion.output_plan import OutputPlan
from roleq_cli.conversion.own_text import CACHE_BYTES, cache_bytes_per_token
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import Stage
from roleq_cli.conversion.rotation import POOL_WEIGHTS, STEP_UNITS
from roleq_cli.errors import RoleqError

_LIBRARY_BYTES = 900e6
_PASS_OPERATIONS = 400  # the elementwise work on one activation takes as long as so many float32 operations
_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Costs:
    """Estimates. `memory_bytes` is needed on the device, which for the CPU is the host."""

    memory_bytes: int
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
    def of(plan: OutputPlan, bits: float, writes_text: bool, active_experts: int) -> "_Counts":
        recipe, anatomy = plan.recipe, plan.original.anatomy
        branches = [branch for half in anatomy.halves for branch in half.branches[:active_experts]]
        used = [site for branch in branches for site in (*branch.readers, branch.writer)]
        return _Counts(
            planes=bits / 1.6,
            weights=sum(math.prod(site.shape) for site in anatomy.sites),
            end_weights=sum(math.prod(anatomy.shapes[name]) for name in anatomy.ends),
            used_weights=sum(math.prod(site.shape) for site in used),
            activations=sum(sum(site.shape) for site in used),
            tokens=(recipe.text_windows + recipe.held_out_windows) * recipe.window,
            feedback_tokens=min(recipe.feedback_windows, recipe.text_windows) * recipe.window,
            written_cache_bytes=writes_text * cache_bytes_per_token(anatomy.halves) * recipe.window,
        )


def _seconds(plan: OutputPlan, counts: _Counts, arithmetic: Arithmetic) -> float:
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
    seconds = counts.tokens * teacher + counts.feedback_tokens * (student + hessians)
    for outputs, inputs in (site.shape for site in anatomy.sites):
        seconds += (inputs**3 / 3 + 4 * outputs * inputs**2) / float32_rate + inputs * 6e-5
    seconds += (counts.weights * 4e-8 + counts.end_weights * 3e-8) / torch.get_num_threads()
    if plan.rotates:
        seconds += 2 * (counts.weights + counts.end_weights) * width / float32_rate
        seconds += recipe.rotation_steps * 4 * width**2 * (STEP_UNITS / dense_rate + width / float32_rate)
    if counts.written_cache_bytes:
        seconds += counts.tokens * (teacher + head + 4 * counts.written_cache_bytes / float32_rate)
    if recipe.runs(Stage.PLANES):
        seconds += recipe.ranking_windows * (window * (3 * teacher + 2 * head) + counts.weights * 4e-9)
    if recipe.runs(Stage.DISTILLATION):
        seconds += recipe.steps * recipe.step_windows * window * (2 * student + between_products + 3 * head)
    return seconds


def _stream_bytes(plan: OutputPlan, counts: _Counts) -> int:
    """The teacher's and the student's streams, twice over while they are saved or loaded."""
    return 8 * plan.original.anatomy.width * (counts.tokens + counts.feedback_tokens)


def _memory_bytes(plan: OutputPlan, counts: _Counts) -> int:
    """That of the hungriest stage, on top of what all hold."""
    recipe, anatomy, item = plan.recipe, plan.original.anatomy, plan.original.working_dtype.itemsize
    teacher, for_backward = item * counts.weights, 6 * counts.activations * recipe.window
    widest = max(anatomy.halves, key=lambda half: sum(branch.writer.shape[1] ** 2 for branch in half.branches))
    hidden = widest.branches[0].writer.shape[1]

    rotation = 4 * min(counts.weights, POOL_WEIGHTS) + 8 * counts.end_weights
    writing = teacher + min(CACHE_BYTES, counts.written_cache_bytes * counts.tokens // recipe.window)
    ranking = teacher + for_backward if recipe.runs(Stage.PLANES) else 0
    hessians = 4 * hidden**2 * (4 + len(widest.branches))
    feedback = _stream_bytes(plan, counts) + hidden * (2 * counts.feedback_tokens + 24 * BATCH_TOKENS) + hessians
    student = counts.weights * counts.planes + for_backward * (1 + counts.planes) / 2
    distillation = student + item * anatomy.width * counts.tokens + 4 * counts.end_weights
    return int(_LIBRARY_BYTES + item * counts.end_weights + max(rotation, writing, ranking, feedback, distillation))


def estimate(plan: OutputPlan, budget: Budget, arithmetic: Arithmetic, writes_text: bool, active_experts: int) -> Costs:
    bits, one_plane = budget.expected_bits(plan), plan.full(1)
    counts = _Counts.of(plan, bits, writes_text, active_experts)
    further_bits = max(bits - block_bits(plan, one_plane), 0)
    file_bytes = plan.planned_header(one_plane).file_bytes + int(further_bits * counts.weights / 8)
    floats = counts.weights + counts.end_weights + plan.original.anatomy.width * counts.tokens
    disk = plan.original.working_dtype.itemsize * floats + _stream_bytes(plan, counts) + 2 * file_bytes
    return Costs(_memory_bytes(plan, counts), disk, _seconds(plan, counts, arithmetic), file_bytes, bits)


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = _GROUP_LIMIT.read_text().strip() if _GROUP_LIMIT.exists() else ""  # a container's own
    return min(free, int(limit)) if limit.isdigit() else free


def check_memory(label: str, costs: Costs, device: torch.device) -> None:
    if (free := available_memory(device)) < costs.memory_bytes:
        needed = f"{costs.memory_bytes / 1e9:.1f} GB of memory"
        raise RoleqError(f"{label}: needs about {needed}, and {device} has {free / 1e9:.1f} GB free.")
