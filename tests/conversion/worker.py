"""One process of a tiny conversion, alone or under torchrun. It saves what the tests compare."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from roleq_cli.commands import app
from roleq_cli.conversion import blocks, converting, divergence, pipeline, recipes, work
from roleq_cli.conversion.sensitivity import output_hessian
from tests.conversions import BEST, EXACT

RANK, SEEN = int(os.environ.get("RANK", 0)), {}


def after(owner, name, see):
    """Have `see` called with a function's arguments, each time that it returns."""
    plain = getattr(owner, name)

    def watched(*arguments):
        result = plain(*arguments)
        see(*arguments)
        return result

    setattr(owner, name, watched)


def see_first_hessians(job, groups, weights, depths):
    for (site, *_), hessian in groups.items():
        if site.path == "model.layers.0.self_attn.q_proj":
            SEEN.update(inputs=hessian.matrix(), drift=hessian.drift, outputs=output_hessian(job, site))


def see_weights(job):
    tensors = [tensor for slot in job.network.slots.values() for tensor in slot.codes().tensors("").values()]
    SEEN["weights"] = torch.cat([tensor.flatten().float() for tensor in (*tensors, *job.network.small.values())])


def see_gradients(job, lessons, start):
    """Those of one step, beside those that this worker finds alone for the same student."""
    parameters = [p for slot in job.network.slots.values() for p in slot.layer.parameters() if p.requires_grad]
    for name, team in (("shared gradients", job.team), ("own gradients", replace(job.team, rank=0, size=1))):
        divergence.add_gradients(replace(job, team=team), lessons, [0, 1, 2, 3], parameters)
        SEEN[name] = torch.cat([parameter.grad for parameter in parameters])
        for parameter in parameters:
            parameter.grad = None


def die_in_the_second_block(weights):
    if Path("fatal").exists() and RANK == 1 and "layers.1" in next(iter(weights)).path:
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    work.SECONDS_BETWEEN_SAVES, converting.fastest_arithmetic = 0, lambda device: EXACT
    recipes.RECIPES[recipes.RecipeName.BEST, recipes.Effort.STANDARD] = replace(BEST, ranking_windows=4)
    after(blocks, "round_groups", see_first_hessians)
    after(blocks, "round_groups", lambda job, groups, weights, depths: die_in_the_second_block(weights))
    after(pipeline, "distill", see_gradients)
    after(pipeline, "round_as_stored", see_weights)
    code = app.run(sys.argv[1:])
    save_file({name: tensor.detach().contiguous() for name, tensor in SEEN.items()}, f"seen.{RANK}")
    sys.exit(code)


if __name__ == "__main__":
    main()
