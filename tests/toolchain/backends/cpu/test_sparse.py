"""The indexer and sparse attention, well past the budget, with lists and rankings of more than a page."""

import numpy as np
import pytest

from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.ir import step as ir
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.float64 import Compiled, row_errors
from tests.support.handmade import VOCAB, Calls, Maker, Oracle

pytestmark = pytest.mark.large
CONTEXT, CHOSEN = 700, 135
ROWS = sequence_rows(np.random.default_rng(0).integers(0, VOCAB, CONTEXT).tolist())
# heads, KV heads, head size; the indexer's heads, their size, and its block; cache, target, tolerance
CASES = [
    (7, 1, 100, 5, 42, 2, "f32", "cpu", 1e-5),
    (16, 2, 64, 4, 64, 4, "f16", "cpu", 1e-3),
    (6, 2, 40, 6, 24, 2, "q8_0", "x86-64-v3", 2e-2),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def model(request, tmp_path_factory):
    heads, kv_heads, size, index_heads, index_size, block, cache_type, target, tolerance = request.param
    m = Maker()
    x, rotation = m.embed(40), m.rotation(9)
    q, k = m.project(x, index_heads * index_size, index_size)
    norms = {"q_norm": m.norm(index_size), "k_norm": m.norm(index_size)}
    rotations = {"rotation": rotation, "k_rotation": m.rotation(9)}
    chosen = m(ir.Index, q=q, k=k, **rotations, **norms, layer=next(m.layers), block=block, count=CHOSEN)
    q, k, v = m.project(x, heads * size, kv_heads * size, kv_heads * size)
    mixed = m.attend(q, k, v, size, rotation=rotation, k_norm=m.norm(size), block=block, chosen=chosen)
    compiled = Compiled(
        ir.Step(m.finish(mixed), CONTEXT, cache_type), tmp_path_factory.mktemp("sparse"), target
    )
    compiled.tolerance = tolerance
    return compiled


def test_against_float64(model):
    errors = row_errors(Calls(model).logits(ROWS), Oracle(model).run(model.step.ops, ROWS))
    dense = model.step.attentions[0].dense_positions
    assert errors[:dense].max() < model.tolerance
    # A rounded key can swap two blocks whose scores are close.
    assert np.quantile(errors[dense:], 1 if model.step.cache_type == "f32" else 0.7) < model.tolerance


def test_bits_follow_the_position_alone(model):
    assert_any_cut_gives_the_same_bits(model.engine, CONTEXT, rounds=3)
