import pytest

pytest.importorskip("resource")

from tests.benchmarks.fuzzing import READERS, is_refused


@pytest.mark.parametrize("reader", READERS)
def test_a_mutated_file_gives_a_result_or_one_of_our_errors(reader):
    assert {is_refused(reader, seed) for seed in range(250)} == {True, False}
