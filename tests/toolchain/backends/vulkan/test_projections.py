"""Every weight format and every shape of projection, against float64 over `gguf.dequantize`."""

import copy

import numpy as np
import pytest

from kilnlm_runtime.bundle.abi import Arithmetic
from kilnlm_runtime.devices.vulkan.device import NO_MATRICES
from kilnlm_runtime.devices.vulkan.gpus import chosen_gpu
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.backends.vulkan import formats, module, projections, weights
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.tensors import Weight
from tests.support.float64 import Builder, row_errors
from tests.support.handmade_checks import Oracle
from tests.support.vulkan import OnVulkan, thorough

TOKENS = np.random.default_rng(0).integers(0, 90, 70).tolist()
TYPES = list(formats.FORMATS)
WIDTH = 512


@pytest.mark.parametrize("type", TYPES)
def test_weights_stay_packed(type):
    matrix = Weight("matrix", 4096, 4096, type)
    assert formats.packed_size(matrix) <= 1.03 * matrix.size


def attending(builder):
    """A decoder has some cache."""
    (x,) = builder.project(builder.stream, [(8, "F32")])
    fields = {"pairing": "halves", "layer": 0, "head_size": 8, "scale": 1.0}
    builder.ops.append(ir.Attend(q=None, k=x, v=x, **fields))
    return builder.finish(128)


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    """A gated pair has two formats in one shader. The weights lie in many pieces."""
    builder, pairs = Builder(90, WIDTH), zip(TYPES[::2], [*TYPES[1::2], "Q4_0"], strict=True)
    x = builder.embed("IQ3_S")
    for first, second in pairs:
        builder.add(*builder.project(x, [(72, first), (72, second)], norm=True, gate="silu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "PIECE_BYTES", 1 << 19)
        return OnVulkan(attending(builder), tmp_path_factory.mktemp("formats"))


@pytest.fixture(scope="module")
def every_shape(tmp_path_factory):
    builder = Builder(90, 96)
    x = builder.embed("F32")
    for out in builder.project(x, [(40, "Q4_0"), (21, "F16"), (35, "Q4_0")], norm=True, bias=True):
        builder.add(out, "BF16" if out.width == 21 else "F32")
    (long,) = builder.project(x, [(2112, "Q8_0")])
    builder.add(long, "Q5_0")
    routes, (scores,) = builder.value(4), builder.project(x, [(5, "F32")])
    builder.ops.append(ir.Route(out=routes, scores=scores, normalise=True))
    shapes = (64, 96, "Q4_0"), (64, 96, "Q4_0"), (96, 64, "Q8_0")
    linears = tuple(builder.linear(5 * rows, columns, type, True) for rows, columns, type in shapes)
    given = {"x": x, "norm": builder.norm(96), "routes": routes, "residual": builder.stream}
    builder.stream = builder.value(96)
    builder.ops.append(ir.Experts(out=builder.stream, linears=linears, gate="clamped", **given))
    with pytest.MonkeyPatch.context() as patch:  # so that it counts as large
        patch.setattr(module, "_SUBMITTED_PRODUCTS", 1 << 21)
        patch.setattr(projections, "_KEPT_BLOCKS", 64)
        patch.setattr(projections, "_MANY_OUTPUTS", 2048)
        return OnVulkan(attending(builder), tmp_path_factory.mktemp("shapes"))


def errors_of_each_op(model, count, rounded):
    """Of what each op adds to the stream."""
    engine, rows, step = model.engine(), sequence_rows(TOKENS[:count]), model.step
    ends = [index + 1 for index in step.stream]
    actual = [engine.residual(rows, end) for end in ends]
    if rounded:
        expected = [model.expected(step.ops[:end], TOKENS[:count], {}) for end in ends]
    else:
        expected = [Oracle(model).run(step.ops[:end], rows) for end in ends]
    return row_errors(np.diff(actual, axis=0), np.diff(expected, axis=0))


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("every_format", 1),
        thorough("every_shape", 1),
        thorough("every_shape", 3),
        thorough("every_shape", 11),
        thorough("every_format", 11),
    ],
)
def test_rounded_inputs(request, name, count):
    errors = errors_of_each_op(request.getfixturevalue(name), count, rounded=True)
    assert np.median(errors, 1).max() < 2e-6  # 3.6e-7 was measured
    assert errors.max() < 2e-3  # an input that lies at the edge of two codes may take either


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "count"), [("every_shape", 17), thorough("every_format", 20), thorough("every_shape", 70)]
)
def test_cooperative_matrices(request, name, count):
    if not chosen_gpu().matrices:
        pytest.skip("the device has none")
    errors = errors_of_each_op(request.getfixturevalue(name), count, rounded=False)
    assert errors.max() < 2e-3  # 6.7e-4 was measured


@pytest.mark.large
@pytest.mark.thorough
def test_prompts_without_cooperative_matrices(every_shape, monkeypatch):
    monkeypatch.setenv(NO_MATRICES, "1")
    plain = copy.copy(every_shape)
    vars(plain).pop("_module", None)
    assert np.median(errors_of_each_op(plain, 20, rounded=True), 1).max() < 1e-5


@pytest.mark.large
@pytest.mark.thorough
@pytest.mark.parametrize("arithmetic", [Arithmetic.AS_ANSWER, Arithmetic.AS_PROMPT])
def test_a_row_has_the_same_bits_in_any_call(every_shape, arithmetic):
    engine, rows, end = every_shape.engine(), sequence_rows(TOKENS), len(every_shape.step.ops)
    with engine.using(arithmetic):
        whole = engine.residual(rows[: 9 if arithmetic == Arithmetic.AS_ANSWER else None], end)
        for count in (1, 8):
            np.testing.assert_array_equal(engine.residual(rows[:count], end), whole[:count])
