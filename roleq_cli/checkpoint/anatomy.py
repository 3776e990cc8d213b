"""Where one model's matrices lie: its row of the architecture table, laid over its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile

from roleq_cli.checkpoint.architectures import ARCHITECTURES, Architecture
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.checkpoint.ties import HEAD
from roleq_cli.errors import RoleqError
from roleq_cli.ternary.roles import Role

_UNCOVERED_FEATURES = ("add_cross_attention", "use_bidirectional_attention", "is_encoder_decoder")


@dataclass(frozen=True)
class Site:
    """A block's matrix: the path of its module, and the tensor or member of a stack that holds it."""

    path: str
    name: str
    member: int | None
    role: Role
    shape: tuple[int, int]  # [out, in], however it is stored

    @property
    def weights(self) -> int:
        return self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class Branch:
    """Readers with one input, and the writer that takes what becomes of their outputs."""

    readers: tuple[Site, ...]
    writer: Site


@dataclass(frozen=True)
class Half:
    """Half a block: stream + output_norm(module(norm(stream))). A mixture has a branch for each expert."""

    block: int
    is_attention: bool
    norm: str
    module: str
    output_norm: str | None
    branches: tuple[Branch, ...]
    is_mixture: bool = False

    @property
    def sites(self) -> list[Site]:
        return [site for branch in self.branches for site in (*branch.readers, branch.writer)]


@dataclass(frozen=True)
class Anatomy:
    """`shapes` are those of the dense tensors, without any tied copy."""

    architecture: Architecture
    shapes: Mapping[str, tuple[int, ...]]

    def path(self, inner: str) -> str:
        return f"{self.architecture.trunk}.{inner}"

    def name_of(self, path: str) -> str | None:
        """The tensor that holds a parameter. Some checkpoints drop the trunk's name, or rename a mixture."""
        renamed = path.replace(".mlp.", f".{self.architecture.mixture}.")
        names = (name.removeprefix(trunk) for name in (path, renamed) for trunk in ("", self.path("")))
        return next((name for name in names if name in self.shapes), None)

    def require(self, path: str) -> str:
        if (name := self.name_of(path)) is None:
            raise RoleqError(f"has no tensor {path!r}, which its architecture needs.")
        return name

    @cached_property
    def embedding(self) -> str:
        path = self.path(f"{self.architecture.embedding}.weight")
        return self.name_of(path) or self.name_of(HEAD) or self.require(path)

    @property
    def head(self) -> str:
        return HEAD if HEAD in self.shapes else self.embedding

    @property
    def ends(self) -> list[str]:
        """The embedding, and the head unless it is tied."""
        return list(dict.fromkeys((self.embedding, self.head)))

    @property
    def is_tied(self) -> bool:
        return self.head == self.embedding

    @property
    def final_norm(self) -> str:
        return self.path(self.architecture.final_norm)

    @property
    def vocabulary(self) -> int:
        return self.shapes[self.embedding][0]

    @property
    def block_weights(self) -> int:
        return sum(site.weights for site in self.sites)

    @property
    def width(self) -> int:
        return self.shapes[self.embedding][-1]

    @cached_property
    def sites(self) -> list[Site]:
        return [site for half in self.halves for site in half.sites]

    @cached_property
    def halves(self) -> list[Half]:
        table, halves = self.architecture, []
        for block in count():
            at = self.path(f"{table.blocks}.{block}")
            if block and not self.name_of(f"{at}.{table.attention_norm}.weight"):
                break
            after = [f"{at}.{norm}" for norm in table.output_norms] if table.output_norms else [None, None]
            attention = (self._branch(at, table.attention_readers, table.attention_writer),)
            module = f"{at}.{table.attention_writer.partition('.')[0]}"
            halves.append(Half(block, True, f"{at}.{table.attention_norm}", module, after[0], attention))
            experts = self._experts(f"{at}.mlp.experts") if table.mixture else ()
            branches = experts or (self._branch(at, table.mlp_readers, table.mlp_writer),)
            halves.append(Half(block, False, f"{at}.{table.mlp_norm}", f"{at}.mlp", after[1], branches, bool(experts)))
        return halves

    def _site(self, path: str, role: Role, parameter: str | None = None, member: int | None = None) -> Site:
        name = self.require(parameter or f"{path}.weight")
        if len(shape := self.shapes[name]) != (2 if member is None else 3) or 0 in shape:
            raise RoleqError(f"{name!r} has the shape {list(shape)}, which is not that of a matrix.")
        return Site(
            path, name, member, role, (shape[-1], shape[-2]) if self.architecture.transposed else (shape[-2], shape[-1])
        )

    def _branch(self, at: str, readers: tuple[str, ...], writer: str) -> Branch:
        return Branch(
            tuple(self._site(f"{at}.{r}", Role.READER) for r in readers), self._site(f"{at}.{writer}", Role.WRITER)
        )

    def _experts(self, at: str) -> tuple[Branch, ...]:
        """Modules are at `experts.N.readers.K` and `experts.N.writer`, whether stored apart or stacked."""

        def expert(number: int, parameters: list[str], member: int | None) -> Branch:
            *readers, writer = parameters
            return Branch(
                tuple(self._site(f"{at}.{number}.readers.{k}", Role.READER, p, member) for k, p in enumerate(readers)),
                self._site(f"{at}.{number}.writer", Role.WRITER, writer, member),
            )

        if stack := self.name_of(f"{at}.down_proj"):
            return tuple(expert(n, [f"{at}.gate_up_proj", f"{at}.down_proj"], n) for n in range(self.shapes[stack][0]))
        apart = ([f"{at}.{n}.{matrix}.weight" for matrix in self.architecture.expert_matrices] for n in count())
        return tuple(expert(n, names, None) for n, names in enumerate(takewhile(lambda p: self.name_of(p[0]), apart)))


def architecture_of(source: Checkpoint) -> Architecture:
    """Refuses what the table does not cover."""
    if source.config is None:
        raise RoleqError(f"{source.label}: is not a model folder with a config.json.")
    if source.architecture is None:
        covered = ", ".join(ARCHITECTURES)
        raise RoleqError(f"{source.label}: its model type {source.model_type!r} is not one of {covered}.")
    for feature in filter(source.config.get, _UNCOVERED_FEATURES):
        raise RoleqError(f"{source.label}: its config sets {feature!r}, which roleq does not cover.")
    return source.architecture
