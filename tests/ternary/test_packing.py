import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roleq_cli import RoleqError, pack_trits, unpack_trits
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.hadamard import block_size, hadamard
from roleq_cli.ternary.keys import FLOAT8_TABLES, keys_of, values_of
from tests.oracles import hadamard_matrix, packed_bytes


@given(st.lists(st.integers(-1, 1), max_size=40), st.sampled_from([np, torch]))
def test_trits_pack_as_the_format_says_and_come_back(trits, library):
    payload = pack_trits(library.asarray(trits, dtype=library.int8))
    assert (bytes(payload.tolist()), payload.dtype) == (packed_bytes(trits), library.uint8)
    assert unpack_trits(payload, (len(trits),)).tolist() == trits


def test_what_is_not_trits_is_refused():
    with pytest.raises(RoleqError, match="-1, 0 or 1"):
        pack_trits(np.array([0, 2]))
    with pytest.raises(RoleqError, match="above 242"):
        unpack_trits(np.array([243], np.uint8), (5,))
    with pytest.raises(RoleqError, match="2 bytes"):
        unpack_trits(np.array([0], np.uint8), (6,))


@pytest.mark.parametrize("name", FLOAT8_TABLES)
def test_every_8_bit_float_has_torchs_value(name):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    np.testing.assert_array_equal(values_of(FLOAT8_TABLES[name], FloatType.BFLOAT16), expected)


def test_bfloat16_is_rounded_once_to_nearest():
    values = torch.randn(10_000)
    assert (keys_of(values.numpy(), FloatType.BFLOAT16) == values.bfloat16().view(torch.uint16).numpy()).all()
    just_above_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert values_of(keys_of(just_above_a_tie, FloatType.BFLOAT16), FloatType.BFLOAT16) == 1 + 2**-7


@pytest.mark.parametrize(("width", "block"), [(576, 64), (960, 64), (1536, 512), (2048, 1024), (6, 2)])
def test_the_hadamard_is_sylvesters_matrix(width, block):
    values = np.random.default_rng(1).standard_normal((3, width))
    assert block_size(width) == block
    for same in (values, torch.tensor(values)):
        np.testing.assert_allclose(hadamard(same, block), values @ hadamard_matrix(width, block), atol=1e-12)
