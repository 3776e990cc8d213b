"""Packed models with the layout that `convert` gives at some number of bits, but random trits, for timing."""

import numpy as np
import torch

from roleq_cli.checkpoint.model_folder import WEIGHTS, copy_companions, marked_as_packed
from roleq_cli.checkpoint.packed_file import PackedWriter
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.checkpoint.tensors import dense_type
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.converting import plan_conversion
from roleq_cli.conversion.planes import allocate, plane_units
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.recipes import RECIPES, Effort, RecipeName
from roleq_cli.progress import silent
from roleq_cli.ternary.keys import keys_of


def write_stand_in(model, bits, folder):
    source, budget, random = open_source(model), Budget.parse(bits, None), np.random.default_rng(42)
    recipe = RECIPES[RecipeName.BEST, Effort.QUICK]
    plan, _ = plan_conversion(source, recipe, budget, Arithmetic(torch.device("cpu")), silent)
    scores = {site.path: torch.tensor(random.exponential(size=units[0])) for site, units in plan.full(1).items()}
    depths = allocate(plan, scores, budget)
    header, bitmaps = plan.planned_header(plane_units(depths)), {}
    depths_by_name = {site.name: depth.numpy() for site, depth in depths.items()}
    for matrix in header.contents.matrices:
        for plane, specs in enumerate(matrix.specs(header.contents.separator)[0]):
            if specs.bitmap:
                bitmaps[specs.bitmap.name] = np.packbits(depths_by_name[matrix.name] > plane, bitorder="little")
    folder.mkdir()
    with PackedWriter(folder / WEIGHTS, header) as writer:
        for spec in header.specs:
            if spec.name in bitmaps:
                data = bitmaps[spec.name]
            elif spec.dtype == "U8":
                data = random.integers(0, 243, spec.size, np.uint8)
                data[-1] = 121  # five zero trits, which is valid padding
            else:
                size = 0.03 if spec.name.endswith(("scales", "rotation")) else 1.0
                data = keys_of(size * random.normal(len(spec.shape) == 1, 0.1, spec.shape), dense_type(spec.dtype))
            writer.append(spec.name, data)
        writer.seal()
    copy_companions(source.path, folder, marked_as_packed(source.config))
    return folder
