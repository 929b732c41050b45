"""Hand-made steps whose ops are checked one at a time."""

import numpy as np

from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.ir.step import Attend, outputs
from tests.support.float64 import Builder, row_errors

VOCAB = 259
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 140).tolist()
TOKENS[:3] = VOCAB - 1, 0, 31


def start(width):
    """A step needs attention, to lay out its cache."""
    builder = Builder(VOCAB, width)
    q, k, v = builder.project(builder.stream, [(8, "F32")] * 3, norm=True)
    builder.ops.append(
        Attend(out=builder.value(8), q=q, k=k, v=v, pairing="halves", layer=0, head_size=8, scale=0.3)
    )
    builder.add(builder.ops[-1].out)
    return builder


def check_each_piece(compiled, count, threads=2, typical=2e-5, worst=2e-5):
    """Each piece starts from the module's own stream, so that the two round the same values to 8 bits."""
    engine, ops, tokens = compiled.engine(threads), compiled.step.ops, TOKENS[:count]
    rows = sequence_rows(tokens)
    values = {ops[0].out: engine.residual(rows, 1).astype(np.float64)}
    for done, op in enumerate(ops[1:-1], 2):
        expected = compiled.expected([op], tokens, values)
        if getattr(op, "residual", None):
            values[outputs(op)[0]] = actual = engine.residual(rows, done).astype(np.float64)
            before = values[op.residual]
            errors = row_errors(actual - before, expected - before)
            assert np.median(errors) < typical and errors.max() < worst, ops[done - 2]
    expected = compiled.expected(ops[-1:], tokens, values)
    assert row_errors(engine.logits(rows), expected).max() < 1e-5
    assert engine.prefill(rows) == expected[-1].argmax()
