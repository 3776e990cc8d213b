#!/bin/sh
# roleq in a script: JSON through a pipe, and exit codes.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python - <<'PYTHON'
import numpy as np
from safetensors.numpy import save_file

shapes = {"embedding": (100, 256), "layers.0.up": (512, 256), "layers.0.down": (256, 512), "layers.0.experts": (4, 256, 64)}
random = np.random.default_rng(42)
save_file({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}, "weights.safetensors")
PYTHON

roleq quantize weights.safetensors --roles "$examples/roles.toml"
roleq account --json | python -c 'import json, sys; print("bits per weight:", json.load(sys.stdin)["total"]["bits_per_weight"])'

# 0 means sound, 1 that a fault was found, and 2 that the check could not be made.
if roleq verify weights.roleq.safetensors --against weights.safetensors --max-error 0.25; then
    roleq unpack weights.roleq.safetensors
fi
printf x >> weights.roleq.safetensors
roleq verify weights.roleq.safetensors || echo "a damaged file exits with $?"
