"""Judged by the gguf package's own decoding of the bytes."""

import gguf
import numpy as np
import pytest

from kilnlm_exporter.convert.requantize import LAYOUTS, requantize
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_toolchain.ir.tensors import dequantize
from tests.support import llama_cpp
from tests.support.tiny_models import write_tiny

NAME = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "f32.gguf", width=256, ffn_width=256, depth=1)


@pytest.fixture(scope="module", params=LAYOUTS)
def quantized(request, original):
    """The type, a matrix as llama.cpp quantises it, its values, and the root mean square of its error."""
    file = GGUFFile(llama_cpp.quantize(original, original.with_name("q.gguf"), request.param))
    assert file.tensors[NAME].type == request.param
    raw = file.read(NAME, 0, 256)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[request.param])
    return (
        request.param,
        raw,
        values,
        (values - dequantize(GGUFFile(original).read(NAME, 0, 256), "F32")).std(),
    )


def low_rank(like, size):
    rng = np.random.default_rng(0)
    change = rng.standard_normal((len(like), 4)) @ rng.standard_normal((4, like.shape[1]))
    return (change * size * like.std() / change.std()).astype(np.float32)


def test_no_change_changes_nothing(quantized):
    type, raw, values, _ = quantized
    assert np.array_equal(dequantize(requantize(raw, type, values, 0 * values, 0), type), values)


@pytest.mark.parametrize("size", [0.02, 0.2, 2.0])
def test_a_change_survives_with_about_the_types_own_error(quantized, size):
    type, raw, values, own_error = quantized
    change = low_rank(values, size)
    moved = dequantize(requantize(raw, type, values, change, 0), type) - values
    assert (moved * change).sum() / (change**2).sum() == pytest.approx(1, abs=0.05)
    assert (moved - change).std() < (2.5 if type.endswith("_K") else 1.5) * own_error * np.hypot(1, size)


def test_rows_do_not_depend_on_how_they_are_grouped(quantized):
    type, raw, values, _ = quantized
    change = low_rank(values, 0.1)
    assert np.array_equal(
        requantize(raw, type, values, change, 0)[7:19],
        requantize(raw[7:19], type, values[7:19], change[7:19], 7),
    )
