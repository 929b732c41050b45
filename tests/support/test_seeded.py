import numpy as np
import pytest

from kilnlm_toolchain.ir.tensors import Weight, read_floats
from tests.support.model_cases import EVERY_TYPE
from tests.support.seeded import SeededSource


@pytest.mark.parametrize("type", EVERY_TYPE)
def test_every_type_keeps_activations_near_one(type):
    values = read_floats(SeededSource([Weight("w", 64, 1024, type)]), "w") * np.sqrt(1024)
    assert abs(values.mean()) < 0.2
    assert 0.7 < values.std() < 1.4


@pytest.mark.parametrize("rows", [40, 5000])
def test_values_depend_on_name_and_seed_but_not_on_the_range(rows):
    tensors = [Weight(name, rows, 576, "Q8_0") for name in "ab"]
    whole = SeededSource(tensors).read("a", 0, rows)
    assert np.array_equal(SeededSource(tensors).read("a", 7, 31), whole[7:31])
    assert len({row.tobytes() for row in whole}) == rows
    assert not np.array_equal(SeededSource(tensors).read("b", 0, rows), whole)
    assert not np.array_equal(SeededSource(tensors, seed=1).read("a", 0, rows), whole)
