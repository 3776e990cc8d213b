"""Before a conversion: say what it will take, and refuse one that the machine has no room for."""

import math
from pathlib import Path

import psutil
import torch

from roleq_cli.checkpoint.destinations import check_room_for_job
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.staging import work_bytes
from roleq_cli.conversion.costs import Costs
from roleq_cli.conversion.team import Team
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Progress

_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = _GROUP_LIMIT.read_text().strip() if _GROUP_LIMIT.exists() else ""  # a container's own
    return min(free, int(limit)) if limit.isdigit() else free


def lacking_memory(costs: Costs, team: Team) -> str | None:
    """Each worker has a GPU of its own, but a machine's workers share its main memory."""
    for place, own in ((team.device, costs.memory_bytes), (torch.device("cpu"), costs.host_bytes)):
        needed = own * (team.local_size if place.type == "cpu" else 1)
        if (free := available_memory(place)) < needed:
            return f"needs about {needed / 1e9:.1f} GB of memory, and {place} has {free / 1e9:.1f} GB free"
    return None


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{max(round(seconds / 60), 1)} min"


def announce(source: Checkpoint, costs: Costs, output: Path, team: Team, progress: Progress) -> None:
    needs = f"{costs.memory_bytes / 1e9:.1f} GB of memory, {math.ceil(costs.disk_bytes / 1e7) / 100:g} GB of disk"
    beside = f", and {costs.host_bytes / 1e9:.1f} GB of main memory" if costs.host_bytes else ""
    progress(Note(f"this needs about {needs} and {_duration(costs.seconds)} on {team.device}{beside}."))
    if lack := lacking_memory(costs, team):
        raise RoleqError(f"{source.label}: {lack}.")
    check_room_for_job(source, output, costs.disk_bytes - work_bytes(output))
