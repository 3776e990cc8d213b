"""The model during a conversion: transformers' own modules, with float or ternary matrices in their slots."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from roleq_cli.checkpoint.anatomy import Anatomy, Half, Site
from roleq_cli.conversion.layers import Dense, Lookup, Slot
from roleq_cli.conversion.products import Arithmetic
from roleq_cli.conversion.work import Tensors
from roleq_cli.runtime.modules import RotatedNorm
from roleq_cli.runtime.skeleton import check_matrices, empty_model, separate_experts


class Enough(Exception):
    """Ends a forward pass once what was wanted of it has been seen."""


class _Silent(nn.Module):
    """Adds nothing to the stream, and remembers what else it was called with."""

    def __init__(self, is_attention: bool) -> None:
        super().__init__()
        self.is_attention = is_attention

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        self.options = options
        return (torch.zeros_like(hidden_states), None) if self.is_attention else torch.zeros_like(hidden_states)


class Network:
    """`small` are the parameters that are not quantized: norm gains, biases, routers and positions."""

    def __init__(self, anatomy: Anatomy, config: Any, arithmetic: Arithmetic) -> None:
        self.anatomy, self.config, self.arithmetic = anatomy, config, arithmetic
        self.model = model = empty_model(config)
        check_matrices(model, anatomy)
        separate_experts(model, anatomy)
        self.slots = {site: Slot(getattr(model.get_submodule(site.path), "bias", None)) for site in anatomy.sites}
        for site, slot in self.slots.items():
            model.set_submodule(site.path, slot)
        self.embedding = Lookup(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))
        model.set_submodule(anatomy.path(anatomy.architecture.embedding), self.embedding)
        model.lm_head = nn.Identity()
        self.small: dict[str, nn.Parameter] = dict(model.named_parameters())
        self._options: dict[int, dict[str, dict[str, Any]]] = {}

    def load_small(self, small: Tensors, rotation: Tensor | None) -> None:
        """Give the model its small parameters, and the stored rotation if it has one."""
        for path in self.small:
            module, _, name = path.rpartition(".")
            self.small[path] = nn.Parameter(small[path].to(self.arithmetic.device, copy=True), requires_grad=False)
            setattr(self.model.get_submodule(module), name, self.small[path])
        if rotation is not None:
            self.model.set_submodule(
                self.anatomy.final_norm, RotatedNorm(self.model.get_submodule(self.anatomy.final_norm), rotation)
            )
        self.model.to(self.arithmetic.device)

    def load_ends(self, embedding: Tensor, head: Tensor) -> None:
        self.embedding.weight = embedding.to(self.arithmetic.device)
        self.model.lm_head = Dense(self.embedding.weight if head is embedding else head, self.arithmetic)

    @contextmanager
    def embedding_as(self, weight: Tensor) -> Iterator[None]:
        own, self.embedding.weight = self.embedding.weight, weight.to(self.arithmetic.device)
        try:
            yield
        finally:
            self.embedding.weight = own

    @contextmanager
    def holding(self, weights: dict[Site, Tensor]) -> Iterator[None]:
        """With these float matrices in their slots; those that nothing has replaced are then let go."""
        for site, weight in weights.items():
            self.slots[site].layer = Dense(weight, self.arithmetic)
        try:
            yield
        finally:
            for site in weights:
                if isinstance(self.slots[site].layer, Dense):
                    self.slots[site].layer = nn.Identity()

    def _attention_options(self, half: Half, length: int) -> dict[str, Any]:
        """The mask and positions that the model hands this half, which depend on nothing but the length."""
        if length not in self._options:
            silent = {other.module: _Silent(other.is_attention) for other in self.anatomy.halves}
            real = {path: self.model.get_submodule(path) for path in silent}
            for path, module in silent.items():
                self.model.set_submodule(path, module)
            with torch.no_grad():
                self.model.base_model(
                    torch.zeros(1, length, dtype=torch.long, device=self.arithmetic.device), use_cache=False
                )
            for path, module in real.items():
                self.model.set_submodule(path, module)
            self._options[length] = {path: module.options for path, module in silent.items()}
        return self._options[length][half.module]

    def enter(self, tokens: Tensor) -> Tensor:
        """The stream as the first block gets it."""
        seen = []

        def catch(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments[0])
            raise Enough

        with self.model.get_submodule(self.anatomy.halves[0].norm).register_forward_pre_hook(catch), suppress(Enough):
            self.model.base_model(tokens.to(self.arithmetic.device), use_cache=False)
        return seen[0]

    def normed(self, half: Half, stream: Tensor) -> Tensor:
        return self.model.get_submodule(half.norm)(stream)

    def added(self, half: Half, stream: Tensor, output: Tensor) -> Tensor:
        """The stream after the half's module has given this output."""
        output = output.reshape(stream.shape)
        return stream + (self.model.get_submodule(half.output_norm)(output) if half.output_norm else output)

    def advance(self, half: Half, stream: Tensor) -> Tensor:
        options = self._attention_options(half, stream.shape[1])
        output = self.model.get_submodule(half.module)(self.normed(half, stream), **options)
        return self.added(half, stream, output[0] if isinstance(output, tuple) else output)

    def leave(self, stream: Tensor) -> Tensor:
        """The final states, which the head reads."""
        return self.model.get_submodule(self.anatomy.final_norm)(stream)

    def final_states(self, stream: Tensor) -> Tensor:
        for half in self.anatomy.halves:
            if self.arithmetic.frugal and torch.is_grad_enabled():
                stream = checkpoint(self.advance, half, stream, use_reentrant=False, preserve_rng_state=False)
            else:
                stream = self.advance(half, stream)
        return self.leave(stream)

    def logits(self, states: Tensor, head: nn.Module | None = None) -> Tensor:
        logits, cap = (head or self.model.lm_head)(states), getattr(self.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits
