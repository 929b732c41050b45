"""Attention in each of its modes: prefill tiles, lone rows, stretches of a long context, and mixed slots."""

import numpy as np
import pytest

from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_toolchain.ir.step import Attend
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.float64 import Builder, Compiled, row_errors

VOCAB, CONTEXT = 101, 421
SEQUENCES = np.random.default_rng(1).integers(0, VOCAB, (3, CONTEXT)).tolist()
# heads, KV heads, head size, rotated pairs, pairing, Q/K norms and a cap, second window, cache, target
CASES = [
    (9, 3, 64, 32, "neighbours", False, 0, "f16", "cpu"),
    (7, 1, 100, 21, "halves", True, 45, "f32", "cpu"),
    (7, 1, 100, 21, "halves", True, 0, "f16", "cpu"),
    (16, 1, 8, 3, "neighbours", True, 300, "f32", "x86-64-v3"),
    (2, 2, 256, 0, "halves", False, 4, "f16", "x86-64-v3"),
    (9, 3, 64, 32, "halves", False, 45, "q8_0", "cpu"),
    (7, 1, 100, 21, "halves", True, 0, "q8_0", "x86-64-v3"),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def model(request, tmp_path_factory):
    heads, kv_heads, size, pairs, pairing, normed, window, cache_type, target = request.param
    builder = Builder(VOCAB, 40)
    rotation = builder.rotation(pairs) if pairs else None
    for layer in range(2):
        matrices = [(count * size, "F32") for count in (heads, kv_heads, kv_heads)]
        q, k, v = builder.project(builder.stream, matrices, norm=True)
        norms = {name: builder.norm(size) for name in ("q_norm", "k_norm") if normed}
        out = builder.value(heads * size)
        placing = {"rotation": rotation, "pairing": pairing, "head_size": size, **norms}
        scoring = {"scale": 1.5 * size**-0.5, "window": layer * window, "cap": 3.0 * (normed and not layer)}
        builder.ops.append(Attend(out=out, q=q, k=k, v=v, layer=layer, **placing, **scoring))
        builder.add(out)
    compiled = Compiled(builder.finish(2 * CONTEXT, cache_type), tmp_path_factory.mktemp("attention"), target)
    compiled.logits = [compiled.expected(compiled.step.ops, tokens, {}) for tokens in SEQUENCES]
    # An entry that lies near a rounding boundary can fall either way: by a thousandth, or one step of 127.
    compiled.tolerance = {"f32": 1e-4, "f16": 1e-3, "q8_0": 5e-3}[cache_type]
    return compiled


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_calls_of_every_size_past_the_end_of_a_page(model, threads):
    engine, rows, start = model.engine(threads), sequence_rows(SEQUENCES[0]), 0
    for size in [1, 1, 29, 1, 1, 2, 13, 260, 1, 1, 8, 101, 1, 1]:
        actual = engine.logits(rows[start : start + size])
        assert row_errors(actual, model.logits[0][start : start + size]).max() < model.tolerance, (
            start,
            size,
        )
        start += size
    assert start == CONTEXT


@pytest.mark.parametrize("threads", [2, 4])
def test_slots_of_different_lengths_in_one_call(model, threads):
    engine, lengths = model.engine(threads), [400, 1, 130]
    engine.reserve(3)
    for slot, length in enumerate(lengths):
        engine.prefill(sequence_rows(SEQUENCES[slot][:length], slot))
    apart = list(enumerate(lengths))
    interleaved = [(slot, length + ahead) for ahead in range(1, 5) for slot, length in apart]
    for places in (apart, interleaved[:5], interleaved):
        actual = engine.logits([Row(SEQUENCES[slot][position], slot, position) for slot, position in places])
        expected = np.array([model.logits[slot][position] for slot, position in places])
        assert row_errors(actual, expected).max() < model.tolerance


def test_bits_follow_the_position_alone(model):
    assert_any_cut_gives_the_same_bits(model.engine, 2 * CONTEXT)


def test_decoding_in_the_module_follows_the_logits_and_stops(model):
    engine, tokens = model.engine(), SEQUENCES[0][:20]
    engine.prefill(sequence_rows(tokens[:-1]))
    decoded = engine.decode([Row(tokens[-1], 0, 19)], 30)[:, 0].tolist()
    expected = model.expected(model.step.ops, tokens + decoded[:-1], {})[19:]
    assert (expected.max(-1) - expected[np.arange(30), decoded]).max() < 1e-3
    stopped = engine.decode([Row(tokens[-1], 0, 19)], 30, stop=[decoded[5]])[:, 0].tolist()
    assert stopped == decoded[: decoded.index(decoded[5]) + 1]
