"""The modules that hold a model's matrices during a conversion."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from roleq_cli.conversion.codes import Codes
from roleq_cli.conversion.products import Arithmetic, DenseProduct, TritProduct
from roleq_cli.ternary.hadamard import hadamard
from roleq_cli.ternary.packing import pack_trits, unpack_trits
from roleq_cli.ternary.roles import Axis


class Dense(nn.Module):
    """A frozen float matrix."""

    def __init__(self, weight: Tensor, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.weight, self.arithmetic = weight.to(arithmetic.device), arithmetic

    def forward(self, inputs: Tensor) -> Tensor:
        return DenseProduct.apply(inputs, self.weight, self.arithmetic)


class Ternary(nn.Module):
    """Frozen trits, with the logarithms of their scales as parameters."""

    def __init__(self, codes: Codes, arithmetic: Arithmetic) -> None:
        super().__init__()
        device, length = arithmetic.device, codes.trits.shape[1 - codes.unit_dim]
        held = pack_trits(codes.trits.to(device)) if arithmetic.frugal else codes.trits.to(device)
        self._codes, self._shape, self.arithmetic = replace(codes, trits=held), tuple(codes.trits.shape), arithmetic
        self._further = torch.cat(codes.covered())[len(codes.depths) :].to(device)
        self.log_scales = nn.Parameter(codes.scales.to(device).log())
        has_cross = codes.cross is not None
        self.log_cross = nn.Parameter(
            (torch.ones(length) if codes.cross is None else codes.cross).to(device).log(), has_cross
        )

    def _trits(self) -> Tensor:
        return unpack_trits(self._codes.trits, self._shape) if self.arithmetic.frugal else self._codes.trits

    def codes(self) -> Codes:
        cross = None if self._codes.cross is None else self.log_cross.detach().exp()
        return replace(self._codes, trits=self._trits(), scales=self.log_scales.detach().exp(), cross=cross)

    def forward(self, inputs: Tensor) -> Tensor:
        trits, further = self._trits(), self._further
        if self._codes.axis is Axis.COLUMN:
            if len(further):
                inputs = torch.cat((inputs, inputs.gather(1, further.expand(len(inputs), -1))), dim=1)
            return TritProduct.apply(inputs, self.log_scales, trits, self.log_cross, self.arithmetic)
        outputs = TritProduct.apply(inputs, self.log_cross, trits, self.log_scales, self.arithmetic)
        if not len(further):
            return outputs
        first, rest = outputs.split((len(self._codes.depths), len(further)), dim=1)
        return first.scatter_add(1, further.expand(len(inputs), -1), rest)


class Slot(nn.Module):
    """A matrix's place in the model: the Hadamard before it, its bias, and a tap to watch its inputs."""

    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias
        self.hadamard = 0
        self.layer: nn.Module = nn.Identity()
        self.tap: Callable[[Tensor], object] | None = None

    def codes(self) -> Codes:
        assert isinstance(self.layer, Ternary)
        return self.layer.codes()

    def product(self, rows: Tensor) -> Tensor:
        """For inputs as the tap sees them."""
        return self.layer(rows) if self.bias is None else self.layer(rows) + self.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if self.hadamard:
            rows = hadamard(rows, self.hadamard)
        if self.tap:
            self.tap(rows)
        return self.product(rows).reshape(*inputs.shape[:-1], -1)


class Lookup(nn.Module):
    """A frozen embedding of any float type that gives float32."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor, self.weight = factor, torch.empty(0)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.weight[tokens].float() * self.factor
