"""A tower's ops, and the details of a decoder's rows."""

import iree.runtime as rt
import numpy as np
import pytest
import torch

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import DETAIL_WORDS, DETAILED_ROWS, Detail
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.errors import DeviceError
from kilnlm_toolchain.ir import step as ir
from tests.support.float64 import Compiled, row_errors
from tests.support.handmade import VOCAB, Calls, Maker, Oracle
from tests.support.seeded import SeededSource

pytestmark = pytest.mark.large
WIDTH = 44
RANDOM = np.random.default_rng(0)
ROWS = sequence_rows(RANDOM.integers(0, VOCAB, 700).tolist())
GIVEN = RANDOM.standard_normal((DETAILED_ROWS, WIDTH))


class Source(SeededSource):
    def read(self, name, start, stop):
        fixed = {"axes": [0, 1, 2] * 3 + [0, 0], "bounds": [-0.5, 0.7]}.get(name.split(".")[1])
        return np.array([fixed], np.float32).view(np.uint8) if fixed else super().read(name, start, stop)


@pytest.mark.parametrize(("pooling", "target"), [("join", "cpu"), ("mean", "x86-64-v3")])
def test_tower(pooling, target, tmp_path):
    m, lengths = Maker(), [420, 6, 36]
    x = m.project(m(ir.Given, out=ir.unnumbered(27), start=0), WIDTH)
    x, rotation = m.embed(WIDTH, 420, by="position", residual=x), m(ir.Given, out=ir.unnumbered(72), start=27)
    normed = m(ir.AddNorm, x=x, norm=m.norm(WIDTH), bias=m.vector(WIDTH), residual=None)
    q, k, v = m.project(m(ir.Clamp, x=normed, bounds=m.vector(2, "bounds")), 144, 144, 144)
    mixed = m.attend(q, k, v, 72, rotation=rotation, q_norm=m.norm(72), v_epsilon=1e-5, causal=False)
    x = m(ir.AddNorm, x=m.project(mixed, WIDTH), norm=m.norm(WIDTH), residual=x)
    m.project(m(ir.Pool, x=x, pooling=pooling, group=6), 50, gate="gelu")
    model = Compiled(ir.Step(tuple(m.ops), 420, "f32"), tmp_path, target, source=Source)
    calls, floats = Calls(model), RANDOM.standard_normal((sum(lengths), 99), np.float32)

    def encode(lengths, floats=floats):
        module = calls.module
        tokens = module.upload(np.zeros((2, sum(lengths)), np.int32))
        given = module.upload(np.array(lengths)), calls.upload(floats, rt.HalElementType.FLOAT_32)
        return module.download(module.call("encode", tokens, *given))

    rows = [(0, text, position, 0) for text, length in enumerate(lengths) for position in range(length)]
    expected = Oracle(model).run(model.step.ops, rows, given=torch.tensor(floats).double())
    assert row_errors(encode(lengths), expected).max() < 1e-5
    assert (encode([419, 7, 36]).view(np.int32) == abi.BAD_ROW).all()
    with pytest.raises(DeviceError, match="99 floats"):
        encode(lengths, floats[1:])


@pytest.fixture(scope="module", params=["f32", "f16"])
def decoder(request, tmp_path_factory):
    m = Maker()
    x, rotation = m.embed(WIDTH, given=True), m.rotation(11, axes=m.vector(11, "axes"))
    for window in (0, 40):
        mixed = m.attend(*m.project(x, 120, 24, 24), 24, rotation=rotation, window=window, ahead=True)
        x = m.project(mixed, WIDTH, residual=x)
    step = ir.Step(m.finish(x), len(ROWS), request.param)
    return Compiled(step, tmp_path_factory.mktemp("details"), source=Source)


def test_rows_of_images(decoder):
    calls, oracle, details = Calls(decoder), Oracle(decoder), np.zeros((DETAILED_ROWS, DETAIL_WORDS), int)
    details[:, : Detail.AHEAD] = RANDOM.integers(-50, 50, (DETAILED_ROWS, 3))
    for start, end in ((3, 20), (21, 500)):
        details[start:end, Detail.AHEAD] = np.arange(end - start)[::-1]
        details[start:end, Detail.GIVEN] = RANDOM.integers(1, DETAILED_ROWS + 1, end - start)
    details[0, Detail.AHEAD], details[505:] = 300, 0
    calls.logits(ROWS[:100])
    oracle.run(decoder.step.ops, ROWS[:100])
    calls.describe(details[:505], GIVEN)
    rows = ROWS[100 : 100 + DETAILED_ROWS]
    expected = oracle.run(decoder.step.ops, rows, details=torch.tensor(details), given=torch.tensor(GIVEN))
    assert row_errors(calls.logits(rows), expected).max() < (
        1e-4 if decoder.step.cache_type == "f32" else 1e-3
    )


@pytest.mark.parametrize(
    ("word", "value"),
    [(Detail.AHEAD, each) for each in (-1, 2, 3)] + [(Detail.GIVEN, -1), (Detail.GIVEN, 513)],
)
def test_bad_details_are_refused(decoder, word, value):
    calls, details = Calls(decoder), np.zeros((1, DETAIL_WORDS), int)
    details[0, word] = value
    calls.describe(details, GIVEN)
    assert calls("prefill", [*ROWS[:2], (0, 1, 0)])[0] == abi.BAD_ROW
