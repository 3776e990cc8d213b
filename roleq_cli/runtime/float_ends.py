"""An embedding and a head that were kept in floats, as `quantize` and `--target gguf` leave them."""

import numpy as np

from roleq_cli.checkpoint.tensors import FLOAT_NAMES
from roleq_cli.runtime.kernels.float_product import multiply_floats
from roleq_cli.runtime.packed_model import PackedModel
from roleq_cli.ternary.kernels.arrays import frozen
from roleq_cli.ternary.keys import values_of


def has_float_ends(model: PackedModel) -> bool:
    """Whether both are matrices that `FloatEnds` can read."""
    tensors = map(model.source.packed.kept.get, model.anatomy.ends)
    return all(t and t.dtype in FLOAT_NAMES.keys() - {"F64"} and len(t.shape) == 2 and t.elements for t in tensors)


class FloatEnds:
    """They stay in the file's own type, and only the embedding's rows that are looked up are ever read."""

    def __init__(self, model: PackedModel) -> None:
        anatomy, kept = model.anatomy, model.source.packed.kept
        weights = {name: kept[name].weights() for name in anatomy.ends}
        whole = {name: (frozen(w.read(slice(0, w.shape[0]))), w.float_type) for name, w in weights.items()}
        self._embedding, self._head = whole[anatomy.embedding], whole[anatomy.head]

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        keys, float_type = self._embedding
        return values_of(keys[tokens], float_type)

    def write_logits(self, state: np.ndarray, out: np.ndarray) -> None:
        keys, float_type = self._head
        multiply_floats(keys, tuple(float_type.layout), state, out)
