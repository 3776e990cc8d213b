"""Matrix products in the fastest type that a device has. Activations and results stay float32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roleq_cli.conversion.int8_kernels import rescale_rows, round_rows

_FEW_TOKENS = 128
_PIECE_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Arithmetic:
    """`dtype` is that of dense products; products with trits use 8-bit integers if `int8`.

    A `frugal` conversion does the same sums in less of the device's memory. It keeps the text's streams on the
    host, and distils with the trits packed and the activations computed again.
    """

    device: torch.device
    dtype: torch.dtype = torch.float32
    int8: bool = False
    frugal: bool = False

    @property
    def stream_device(self) -> torch.device:
        return torch.device("cpu") if self.frugal else self.device

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self.dtype) @ right.to(self.dtype)).float()

    def between_scales(
        self, inputs: Tensor, before: Tensor, trits: Tensor, after: Tensor, partners: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """((inputs · before) @ trits) · after, and Σ over rows of the inputs and of that, each times its partner."""
        if not self.int8:
            result = self.product(inputs * before, trits).mul_(after)
            pairs = zip((inputs, result), partners, strict=True)
            return result, [None if partner is None else (own * partner).sum(0) for own, partner in pairs]
        inputs = inputs.detach().contiguous()
        dots = [torch.zeros(0 if partner is None else partner.shape[1]) for partner in partners]
        first, second = ((inputs if partner is None else partner).detach().contiguous().numpy() for partner in partners)
        rounded, steps = torch.empty(inputs.shape, dtype=torch.int8), torch.empty(len(inputs)).numpy()
        round_rows(inputs.numpy(), before.numpy(), first, rounded.numpy(), steps, dots[0].numpy())
        sums = torch._int_mm(rounded, trits)
        rescale_rows(sums.numpy(), steps, after.numpy(), second, dots[1].numpy())
        return sums.view(torch.float32), [dot if len(dot) else None for dot in dots]


def fastest_arithmetic(device: torch.device) -> Arithmetic:
    """Without their own instructions, bfloat16 and 8-bit products are far slower than float32."""
    if device.type == "cuda":
        return Arithmetic(device, torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float32)
    has = torch.cpu.get_capabilities() if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
    return Arithmetic(device, torch.bfloat16 if has.get("avx512_bf16") else torch.float32, bool(has.get("avx512_vnni")))


class DenseProduct(torch.autograd.Function):
    """inputs @ weightᵀ for a frozen weight, of which no converted copy is kept for the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, arithmetic: Arithmetic) -> Tensor:
        context.weight, context.arithmetic = weight, arithmetic
        if weight.dtype == arithmetic.dtype or weight.is_cuda or len(inputs) > _FEW_TOKENS:
            return arithmetic.product(inputs, weight.T)
        # Converting the whole weight would take longer than the product; a piece stays in the cache.
        pieces = weight.split(max(_PIECE_WEIGHTS // weight.shape[1], 1))
        return torch.cat([arithmetic.product(inputs, piece.T) for piece in pieces], dim=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.arithmetic.product(gradient, context.weight), None, None


class TritProduct(torch.autograd.Function):
    """((inputs · a) @ tritsᵀ) · b, with scales given as logarithms.

    The gradient of log a is Σ inputs · ∂inputs, and that of log b is Σ outputs · ∂outputs, so the backward
    pass needs one product, not two.
    """

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, log_a: Tensor, trits: Tensor, log_b: Tensor, arithmetic: Arithmetic
    ) -> Tensor:
        before, after = log_a.exp(), log_b.exp()
        outputs, _ = arithmetic.between_scales(inputs, before, trits.T, after, (None, None))
        context.parts = (after, before, arithmetic)
        context.save_for_backward(
            trits, outputs if log_b.requires_grad else None, inputs if log_a.requires_grad else None
        )
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (after, before, arithmetic), (trits, *partners) = context.parts, context.saved_tensors
        of_inputs, (of_b, of_a) = arithmetic.between_scales(gradient, after, trits, before, partners)
        return of_inputs, of_a, None, of_b, None
