"""What a converted file will hold, and so its exact size, for any choice of planes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from roleq_cli.checkpoint.anatomy import Half, Site
from roleq_cli.checkpoint.contents import Contents, Description, Fit, StoredRotation, separator_for
from roleq_cli.checkpoint.packed_file import PackedHeader
from roleq_cli.checkpoint.tensors import DTYPE_OF, TensorSpec, dense_type
from roleq_cli.conversion.original import Original
from roleq_cli.conversion.recipes import Ranking, Recipe, Stage, Target
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.hadamard import block_size
from roleq_cli.ternary.roles import Axis, Role

# Scales may turn out to be float16, whose name takes less of the header.
_PLANNED_SCALES = FloatType.BFLOAT16
_MOST_SHAPED_OUTPUTS = 8192

PlaneUnits = Mapping[Site, tuple[int, ...]]


@dataclass(frozen=True)
class OutputPlan:
    original: Original
    recipe: Recipe
    end_planes: int = 3  # of the embedding and the head
    affords_cross_scales: bool = True

    @property
    def for_gguf(self) -> bool:
        return self.recipe.target is Target.GGUF

    @property
    def packed_ends(self) -> list[str]:
        """For GGUF they stay in floats, so that they are rounded only once."""
        return [] if self.for_gguf else self.original.anatomy.ends

    @property
    def float_ends(self) -> list[str]:
        return self.original.anatomy.ends if self.for_gguf else []

    @cached_property
    def row_scales_only(self) -> set[Site]:
        """In GGUF a column scale must fold into one row of the matrix before it."""
        if not self.for_gguf:
            return set()
        branches = [half.branches[0] for half in self.original.anatomy.halves]
        shared = {branch.writer for branch in branches if branch.writer.shape[1] != branch.readers[-1].shape[0]}
        return shared.union(*(branch.readers for branch in branches))

    @property
    def rotates(self) -> bool:
        return self.recipe.runs(Stage.ROTATION)

    @property
    def rotates_stream(self) -> bool:
        return self.rotates and not self.original.anatomy.architecture.fixed_stream

    @property
    def stores_rotation(self) -> bool:
        """Folding the last gain into the head would untie it from the embedding."""
        return self.rotates_stream and self.original.anatomy.is_tied

    @cached_property
    def hadamard(self) -> dict[Site, int]:
        """The block size before each MLP's writer."""
        halves = [half for half in self.original.anatomy.halves if not half.is_attention]
        writers = [branch.writer for half in halves for branch in half.branches]
        if self.for_gguf or not self.rotates:
            return {}
        return {site: block_size(site.shape[1]) for site in writers if site.shape[1] % 2 == 0}

    def stream_readers(self, half: Half) -> dict[str, str]:
        """The paths of all in a half that reads the stream, with their tensors' names."""
        readers = {site.path: site.name for site in half.sites if site.role is Role.READER}
        router = f"{half.module}.gate.weight"
        return readers | ({router: self.original.small[router].name} if half.is_mixture else {})

    def stream_writers(self, half: Half) -> dict[str, str]:
        """The same for all that adds to it."""
        writers, small = {branch.writer.path: branch.writer.name for branch in half.branches}, self.original.small
        return writers | {bias: small[bias].name for path in writers if (bias := f"{path}.bias") in small}

    def axis(self, site: Site) -> Axis:
        return Axis.ROW if site in self.row_scales_only else self.recipe.axis.axis_for(site.role)

    def has_cross_scales(self, site: Site) -> bool:
        return self.recipe.two_sided and self.affords_cross_scales and site not in self.row_scales_only

    @property
    def ranks_units(self) -> bool:
        return self.recipe.runs(Stage.PLANES) and self.recipe.ranking is not Ranking.RANDOM

    def shapes_outputs(self, site: Site) -> bool:
        """Whether errors are fed back along its outputs too, which takes enough gradients to know their Hessian."""
        recipe = self.recipe
        most = min(recipe.ranking_windows * recipe.window // 2, _MOST_SHAPED_OUTPUTS)
        return recipe.feeds_back_on_both_sides and site.shape[0] <= most and ".experts." not in site.path

    @property
    def shapes_head(self) -> bool:
        """An even grid suits only rotated rows."""
        return self.recipe.feeds_back_on_both_sides and self.rotates_stream and not self.for_gguf

    def units_and_length(self, site: Site) -> tuple[int, int]:
        return self.axis(site).units_and_length(site.shape)

    def full(self, planes: int) -> PlaneUnits:
        return {site: (self.units_and_length(site)[0],) * planes for site in self.original.anatomy.sites}

    def layout(self, site: Site, plane_units: tuple[int, ...]) -> Layout:
        transposed = self.original.anatomy.architecture.transposed
        shape, axis = (site.shape[1], site.shape[0]) if transposed else site.shape, self.axis(site).flipped(transposed)
        return Layout(
            shape,
            axis,
            _PLANNED_SCALES,
            plane_units,
            self.has_cross_scales(site),
            self.hadamard.get(site, 0),
            transposed,
        )

    def end_layout(self, name: str) -> Layout:
        """Each token's vector is a unit. The embedding is a writer that is stored [in, out]."""
        tokens, width = self.original.anatomy.shapes[name]
        transposed = name == self.original.anatomy.embedding
        return Layout((tokens, width), Axis.ROW, _PLANNED_SCALES, (tokens,) * self.end_planes, transposed=transposed)

    def describe(self, place: Site | str, layout: Layout) -> Description:
        tensors = self.original.source.tensors
        if isinstance(place, Site):
            return Description(place.name, place.role, tensors[place.name].dtype, Fit.CALIBRATED, layout, place.member)
        role = Role.WRITER if layout.transposed else Role.READER
        return Description(place, role, tensors[place].dtype, Fit.CALIBRATED, layout)

    def _stored_rotation(self) -> StoredRotation:
        anatomy, small = self.original.anatomy, self.original.small
        readers = {
            name: small[f"{h.norm}.weight"].name for h in anatomy.halves for name in self.stream_readers(h).values()
        }
        writers = dict.fromkeys(name for half in anatomy.halves for name in self.stream_writers(half).values())
        return StoredRotation(readers, (anatomy.embedding, *writers), anatomy.architecture.gain_offset)

    def header(self, layouts: Mapping[Site | str, Layout]) -> PackedHeader:
        original, source = self.original, self.original.source
        order = {name: index for index, name in enumerate(source.tensors)}
        matrices = sorted((self.describe(*item) for item in layouts.items()), key=lambda m: (order[m.name], m.member))
        rotation = self._stored_rotation() if self.stores_rotation else None
        contents = Contents(separator_for(source.tensors), tuple(matrices), original.ties, source.metadata, rotation)
        floats = (*original.small.values(), *(source.tensors[name] for name in self.float_ends))
        others = [TensorSpec(t.name, DTYPE_OF[dense_type(t.dtype)], t.shape) for t in floats]
        if rotation:
            others.append(TensorSpec(contents.rotation_name, "F16", (original.anatomy.width,) * 2))
        return PackedHeader(contents, [*others, *original.buffers])

    def planned_header(self, plane_units: PlaneUnits) -> PackedHeader:
        layouts: dict[Site | str, Layout] = {name: self.end_layout(name) for name in self.packed_ends}
        return self.header(layouts | {site: self.layout(site, units) for site, units in plane_units.items()})
