"""Products with a packed matrix on a GPU. Its bytes stay in the order that the CPU's kernels use."""

import torch
from torch import Tensor

from roleq_cli.runtime.kernels import store as field
from roleq_cli.runtime.kernels.cpu import GROUP, PANEL
from roleq_cli.runtime.kernels.store import Store
from roleq_cli.ternary.hadamard import hadamard
from roleq_cli.ternary.triton_support import runs_triton
from roleq_cli.ternary.workers import runs
lazy from roleq_cli.runtime.triton_product import multiply

FEW_TOKENS = 4  # the Triton kernel reads the matrix once for each token
_TILE_WEIGHTS = 1 << 24


class DeviceMatrix:
    """The first matrix of a store, copied to a device. By default Triton is used where it runs."""

    def __init__(self, store: Store, device: torch.device, use_triton: bool | None = None) -> None:
        entry = store.table[0].tolist()
        self.device, self._outputs, self._hadamard = device, entry[field.OUTPUTS], entry[field.HADAMARD]
        self._use_triton = runs_triton(device) if use_triton is None else use_triton
        rows, columns, panels, groups = (entry[key] for key in (field.ROWS, field.COLUMNS, field.PANELS, field.GROUPS))
        codes, floats, indices = map(torch.from_numpy, (store.codes, store.floats, store.indices))
        self._codes = codes[: 4 * PANEL * panels * groups].view(panels, groups, PANEL, 4).to(device)
        self._words = self._codes.view(torch.int32)[..., 0]
        self._before = floats[entry[field.BEFORE] :][:columns].to(device)
        self._after = floats[entry[field.AFTER] :][:rows].to(device)
        self._further = indices[: rows - self._outputs + columns - entry[field.INPUTS]].to(device).long()
        self._powers = torch.tensor([1, 3, 9, 27, 81], dtype=torch.uint8, device=device)[:, None]

    def _trits(self, panels: slice, dtype: torch.dtype) -> Tensor:
        """A byte times 3^k, modulo 256, is a fraction whose leading base-3 digit is the byte's k-th."""
        fractions = self._codes[panels].transpose(1, 2)[..., None, :] * self._powers
        trits = (fractions > 170).to(dtype).sub_((fractions < 86).to(dtype))
        return trits.reshape(-1, self._codes.shape[1] * GROUP)[:, : len(self._before)]

    def _wide_product(self, inputs: Tensor) -> Tensor:
        if self._use_triton and 0 < len(inputs) <= FEW_TOKENS:
            return multiply(self._words, inputs.contiguous(), self._before, self._after)
        # Sums of unscaled trits could pass float16's range.
        dtype = torch.bfloat16 if inputs.dtype is torch.bfloat16 else torch.float32
        scaled, tiles = (
            (inputs * self._before).to(dtype),
            runs(len(self._codes), max(_TILE_WEIGHTS // self._codes[0].numel() // 5, 1)),
        )
        sums = torch.cat([scaled @ self._trits(tile, dtype).T for tile in tiles], dim=1)
        return sums[:, : len(self._after)] * self._after

    def product(self, inputs: Tensor) -> Tensor:
        """inputs [tokens, in] @ Wᵀ, in float32."""
        if self._hadamard:
            inputs = hadamard(inputs.float(), self._hadamard).to(inputs.dtype)
        if inputs.shape[1] < len(self._before):
            inputs = torch.cat((inputs, inputs[:, self._further]), dim=1)
        outputs = self._wide_product(inputs)
        if outputs.shape[1] == self._outputs:
            return outputs
        return outputs[:, : self._outputs].index_add(1, self._further, outputs[:, self._outputs :])
