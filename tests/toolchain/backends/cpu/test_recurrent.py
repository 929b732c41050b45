"""Recurrent layers and their rewinding, several residual streams, n-grams, and a head that drafts."""

import numpy as np
import pytest

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_toolchain.ir import step as ir
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.float64 import Compiled, row_errors
from tests.support.handmade import END, NO_STOP, VOCAB, Calls, Maker, Oracle

WIDTH, STREAMS, CONTEXT = 44, 3, 200
WIDE = WIDTH * STREAMS
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 150).tolist()
TOKENS[10] = TOKENS[20] = TOKENS[21] = END
ROWS = sequence_rows(TOKENS)
NO_RECORDS = np.array([[-1]])


def hybrid(table_type, columns):
    m = Maker()

    def inject(x, stream, by=None):
        fields = {"by": by, "scale": 2.0, "norm": m.norm(WIDE), "count": STREAMS, "width": WIDE}
        return m(ir.Inject, x=x, residual=stream, **fields)

    def mixed(normed):
        by = m.project(m.project(normed, 19, gate="silu"), WIDE)
        return m(ir.Multiply, out=ir.unnumbered(WIDTH), x=normed, by=by, gate="sigmoid", folds=STREAMS)

    stream, normed = inject(m.embed(WIDTH), None)
    keys, values = m.project(m.n_grams(table_type, columns), WIDE, WIDTH)
    stream, normed = inject(values, stream, m(ir.Match, out=ir.unnumbered(STREAMS), x=keys, by=normed))
    stream, normed = inject(m.convolve(normed, 4, "silu", dilation=3), stream)
    for layer in (
        lambda x: m.delta_rule(x, 6, 2, 48),
        lambda x: m.experts(x, 37, 3, 21, normalise=True, biases=m.vector(37), scales=m.vector(37, "norm")),
        lambda x: m.scan(x, 6, 3, 20, 72),
        lambda x: m.experts(x, 5, 2, 40, normalise=False),
    ):
        stream, normed = inject(m.project(layer(mixed(normed)), WIDTH), stream, m.project(normed, STREAMS))
    hidden, table, output = mixed(normed), m.linear(VOCAB, WIDTH).matrix, m.linear(VOCAB, WIDTH)
    delayed, cached, own = next(m.layers), next(m.layers), next(m.layers)

    def head_input(x):
        earlier, token = m.convolve(x, 2, layer=delayed), m(ir.Embed, table=table, scale=3.0)
        return m(ir.Join, slices=(ir.Slice(token, 1, 43), ir.Slice(earlier, 7, 30)))

    k, v = m.project(head_input(hidden), 24, 24)
    m.attend(None, k, v, 24, cached, rotation=m.rotation(5))
    m.attend(None, v, k, 12, own, window=9)
    ops = m.finish(hidden, output, stream=stream)

    q, k, v = m.project(head_input(m(ir.Embed, table=table, scale=1.0)), 72, 24, 24)
    x = m.project(m.attend(q, k, v, 24, cached, rotation=m.rotation(5)), WIDTH)
    borrowed = {"rotation": m.rotation(3, anchored=True), "window": 9, "borrowed_heads": 2, "shared": True}
    x = m.project(m.attend(q, None, None, 12, own, **borrowed), WIDTH, residual=x)
    m.convolve(x, 2, layer=delayed)
    return ir.Step(ops, CONTEXT, "f32", draft=m.finish(x, output, norm=m.norm(WIDTH)))


LARGE = [pytest.param(("x86-64-v3", "Q4_0", 32), marks=pytest.mark.large, id="x86-64-v3")]


@pytest.fixture(scope="module", params=[pytest.param(("cpu", "BF16", 20), id="cpu"), *LARGE])
def model(request, tmp_path_factory):
    target, *table = request.param
    return Compiled(hybrid(*table), tmp_path_factory.mktemp("hybrid"), target)


def test_against_float64(model):
    calls, expected = Calls(model), Oracle(model).run(model.step.ops, ROWS)
    assert row_errors(calls.logits(ROWS), expected).max() < 1e-4
    for name, value, argument in (("residual", model.step.residual, 999), ("hidden", model.step.head.x, 0)):
        made = next(at for at, op in enumerate(model.step.ops) if value in ir.outputs(op))
        expected = Oracle(model).run(model.step.ops[: made + 1], ROWS)
        assert row_errors(calls(name, ROWS, argument), expected).max() < 1e-4


def test_bits_follow_the_position_alone(model):
    assert_any_cut_gives_the_same_bits(model.engine, CONTEXT, rounds=3)


@pytest.mark.parametrize("threads", [1, 3])
def test_going_on_from_any_guess_gives_the_same_bits(model, threads):
    expected, calls, random = Calls(model).logits(ROWS), Calls(model, threads), np.random.default_rng(threads)
    done = dict.fromkeys(range(2), 0)
    while min(done.values()) < len(ROWS):
        rows, kept = [], []
        for slot, start in done.items():
            right = sequence_rows(TOKENS[start : start + random.choice([1, 1, 2, 5, 8, 60, 66])], slot, start)
            wrong = random.integers(0, VOCAB, random.integers(0, 8) if right else 0).tolist()
            kept += range(len(rows), len(rows) + len(right))
            done[slot] += len(right)
            rows += right + sequence_rows(wrong, slot, done[slot])
        np.testing.assert_array_equal(calls.logits(rows)[kept], expected[[rows[at].position for at in kept]])


def test_drafts_against_float64(model):
    calls, oracle, rows = Calls(model), Oracle(model, 2), [ROWS[30], Row(9, 1, 12)]
    prompts = ROWS[:30] + sequence_rows(TOKENS[40:52], 1)
    calls.logits(prompts)
    oracle.run(model.step.ops, prompts)
    first, drafts = calls("draft_logits", rows), calls("draft", rows, abi.MAX_DRAFT, 41)
    for drafted, tokens in enumerate(drafts):
        expected = oracle.run(model.step.draft, rows, drafted=drafted)
        assert drafted or row_errors(first, expected).max() < 1e-4
        assert tokens.tolist() == expected[:, :41].argmax(1).tolist()
        rows = [Row(token, row.slot, row.position + 1) for token, row in zip(tokens, rows, strict=True)]
    np.testing.assert_array_equal(calls.logits(ROWS[30:40]), Calls(model).logits(ROWS[:40])[30:])


def sampling_record(steps):
    """Penalties, and biases for the three tokens that a draft may have, so that many drafts are right."""
    floats = np.array([1.0, 1, 0, 1.01, 0.01, 0.01], np.float32).view(np.int32)
    draws = np.random.default_rng(1).random(steps, np.float32).view(np.int32)
    biases = [word for token in range(3) for word in (token, np.float32(40).view(np.int32))]
    return np.array([[*floats, 0, 20, 21, 3, *draws, *TOKENS[:21], *biases]])


@pytest.mark.parametrize(("rows", "threads", "sampled"), [(2, 1, False), (4, 2, True), (8, 5, True)])
def test_rounds_give_the_plain_answer(model, rows, threads, sampled):
    plain, calls, steps = Calls(model), Calls(model, threads), 90
    records, alternatives = (sampling_record(steps), 2) if sampled else (NO_RECORDS, -1)
    plain.logits(ROWS[:20])
    expected = plain("choose", ROWS[20:21], 0, steps, NO_STOP, records, NO_RECORDS, alternatives)[:, 0]
    tokens = [*TOKENS[:21], *expected[:, 0]]
    for stop in (abi.NO_TOKEN, expected[40, 0]):
        calls.logits(ROWS[:20])
        stops = np.array(abi.stop_list([stop]))
        answer = calls("speculate", ROWS[20 : 20 + rows], steps, 3, stops, records, alternatives)
        taken = [*expected[:, 0], abi.NO_TOKEN].index(stop) + (stop >= 0)
        np.testing.assert_array_equal(answer[:taken], expected[:taken])
        assert (answer[taken:-1] == abi.NO_TOKEN).all()
        assert 0 < answer[-1, 0] <= taken - 10 * (sampled and taken == steps)
        text = sequence_rows(tokens[: 21 + taken])
        np.testing.assert_array_equal(calls.logits(text[-1:]), plain.logits(text)[-1:])


def test_rounds_refuse_rows_that_do_not_follow_each_other(model):
    answer = Calls(model)("speculate", [ROWS[0], ROWS[2]], 4, VOCAB, NO_STOP, NO_RECORDS, -1)
    assert (answer == abi.BAD_ROW).all()


@pytest.mark.large
@pytest.mark.parametrize("type", ["F32", "F16", "Q8_0", "IQ4_NL"])
def test_each_type_of_table(type, tmp_path):
    m = Maker()
    x = m.project(m.n_grams(type, 64), 8, residual=m.embed(8))
    m.attend(None, x, x, 8)
    model = Compiled(ir.Step(m.finish(x), CONTEXT, "f32"), tmp_path)
    assert row_errors(Calls(model).logits(ROWS), Oracle(model).run(model.step.ops, ROWS)).max() < 1e-5
