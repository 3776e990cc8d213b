"""What a conversion will take: memory, disk and time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from roleq_cli.conversion.blocks import BATCH_TOKENS
from roleq_cli.conversion.budget import Budget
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


def estimate(plan: OutputPlan, budget: Budget, arithmetic: Arithmetic, writes_text: bool, active_experts: int) -> Costs:
    """From counts of operations, and this device's speed on one large product."""
    recipe, anatomy, bits = plan.recipe, plan.original.anatomy, budget.expected_bits(plan)
    width, window, planes = anatomy.width, recipe.window, bits / 1.6
    vocabulary, item = anatomy.shapes[anatomy.embedding][0], plan.original.working_dtype.itemsize
    weights = sum(site.shape[0] * site.shape[1] for site in anatomy.sites)
    ends = vocabulary * width * len(plan.original.anatomy.ends)
    active = [b for half in anatomy.halves for b in half.branches[: active_experts if half.is_mixture else 1]]
    used = sum(site.shape[0] * site.shape[1] for branch in active for site in (*branch.readers, branch.writer))
    activations = sum(sum(site.shape) for branch in active for site in (*branch.readers, branch.writer))
    all_tokens = (recipe.text_windows + recipe.held_out_windows) * window
    fitted_tokens = min(recipe.feedback_windows, recipe.text_windows) * window

    exact = _operations_per_second(lambda square: square @ square, arithmetic.device)
    dense = _operations_per_second(lambda square: arithmetic.product(square, square), arithmetic.device)
    trits = max(dense, 4 * exact) if arithmetic.int8 else dense
    passes = (_PASS_OPERATIONS * activations + 2 * len(anatomy.halves) * window * width) / exact
    head = (2 / dense + 50 / width / exact) * vocabulary * width
    teacher, student = 2 * used / dense + passes, 2 * used * planes / trits + passes
    seconds = all_tokens * teacher + fitted_tokens * (student + (1 + recipe.drift_correction) * teacher * 0.8)
    for site in anatomy.sites:
        seconds += (site.shape[1] ** 3 / 3 + 4 * site.shape[0] * site.shape[1] ** 2) / exact + site.shape[1] * 6e-5
    seconds += (weights * 2e-8 + ends * 1.5e-8) * 2 / torch.get_num_threads()
    if plan.rotates:
        seconds += 2 * (weights + ends) * width / exact
        seconds += recipe.rotation_steps * (4 * STEP_UNITS * width**2 / dense + 4 * width**3 / exact)
    if recipe.runs(Stage.PLANES):
        seconds += recipe.ranking_windows * (window * (3 * teacher + 2 * head) + weights * 4e-9)
    if recipe.runs(Stage.DISTILLATION):
        seconds += recipe.steps * recipe.step_windows * window * (2 * student + passes + 3 * head)
    cache = cache_bytes_per_token(anatomy.halves) * window
    if writes_text:
        seconds += all_tokens * (teacher + head + 4 * cache / exact)

    saved_for_backward = 6 * activations * window
    widest = max(anatomy.halves, key=lambda half: sum(b.writer.shape[1] ** 2 for b in half.branches))
    hidden = widest.branches[0].writer.shape[1]
    streams = 4 * width * (all_tokens + fitted_tokens)
    stages = (
        4 * min(weights, POOL_WEIGHTS) + 8 * ends,
        item * weights + (min(CACHE_BYTES, cache * all_tokens // window) if writes_text else 0),
        item * weights + saved_for_backward if recipe.runs(Stage.PLANES) else 0,
        2 * streams + hidden * (2 * fitted_tokens + 24 * BATCH_TOKENS + 4 * hidden * (4 + len(widest.branches))),
        weights * planes + saved_for_backward * (1 + planes) / 2 + item * width * all_tokens + 4 * ends,
    )
    least = plan.planned_header(plan.full(1)).file_bytes
    file_bytes = int(least + max(bits - 8 * least_block_bytes(plan) / weights, 0) * weights / 8)
    disk = item * (weights + ends + width * all_tokens) + 2 * streams + 2 * file_bytes
    return Costs(int(_LIBRARY_BYTES + item * ends + max(stages)), disk, seconds, file_bytes, bits)


def least_block_bytes(plan: OutputPlan) -> int:
    return sum(plan.layout(*item).bits.stored_bytes for item in plan.full(1).items())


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
