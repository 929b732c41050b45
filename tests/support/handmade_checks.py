"""What the steps of `handmade` must do, by their torch definitions in float64.

A `model` has a `step`, its `source` and `plan`, and `module(threads)`, which loads it. On a GPU it has the
`arithmetic` of its calls too.
"""

import iree.runtime as rt
import numpy as np
import pytest
import torch

from kilnlm_exporter.models import ops
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import DETAIL_WORDS, DETAILED_ROWS, GIVEN_ROWS_AT, UNIT, Detail
from kilnlm_runtime.devices.lifetime import Held
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.errors import DeviceError
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.paging import whole_units
from tests.support.handmade import END, LONG_CONTEXT, VOCAB, WIDTH
from tests.support.plain_steps import source_weights

TOKENS = np.random.default_rng(0).integers(0, VOCAB, 150).tolist()
TOKENS[10] = TOKENS[20] = TOKENS[21] = END
ROWS = sequence_rows(TOKENS)
NO_RECORDS = np.array([[-1]])
NO_STOP = np.array(abi.stop_list([]))
LONG_ROWS = sequence_rows(np.random.default_rng(0).integers(0, VOCAB, LONG_CONTEXT).tolist())
GIVEN = np.random.default_rng(0).standard_normal((DETAILED_ROWS, WIDTH))


class Oracle:
    def __init__(self, model, slots=1):
        step = model.step
        self._weight = source_weights(model.source)
        self.states = (
            {} if step.encodes else ops.new_states(step.ops, slots, step.context, *[torch.float64] * 2)
        )

    def run(self, steps_ops, rows, **extras):
        """The last op's result. `extras` are attributes of the `Call`."""
        call, values = ops.Call(torch.tensor(np.array(rows)).T, self._weight, self.states), {}
        vars(call).update(extras)
        for op in steps_ops:
            results = call.run(op, values)
            values |= zip(ir.outputs(op), results, strict=False)
        return results[0].numpy()


class Calls:
    """A module's entry points, on a state with a few slots and with nothing in between."""

    def __init__(self, model, threads=2):
        self._plan, self.module = model.plan, model.module(threads)
        self._slot_bits = np.array([0, getattr(model, "arithmetic", 0) << abi.ARITHMETIC_SHIFT, 0])
        self._state = None if model.step.encodes else self.module.call("new_state", 3)

    def __call__(self, name, rows, *arguments):
        given = [
            x if isinstance(x, int) else self.module.upload(x)
            for x in ((rows + self._slot_bits).T.copy(), *arguments)
        ]
        result, *_, self._state = self.module.call(name, *given, self._state)
        return self.module.download(result)

    def logits(self, rows):
        size = self._plan.chunk
        return np.concatenate([self("logits", rows[at : at + size], 0) for at in range(0, len(rows), size)])

    def describe(self, details, given):
        lines = np.vstack([[len(details), *[0] * (DETAIL_WORDS - 1)], details]).astype(np.int32)
        whole = np.zeros(whole_units(GIVEN_ROWS_AT + 4 * given.size), np.int8)
        for at, values in ((0, lines), (GIVEN_ROWS_AT, given.astype(np.float32))):
            whole[at:][: values.nbytes] = values.view(np.int8).ravel()
        places = 0, self._plan.details_at // UNIT, len(whole) // UNIT
        self._state = self.module.call(
            "copy_pages", self.upload(whole, rt.HalElementType.INT_8), *places, self._state
        )

    def upload(self, array, type):
        owner, kinds = self.module.device.owner, (rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT)
        return Held(owner.hal.allocator.allocate_buffer_copy(*kinds, owner.hal, array, type), owner)


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def check_logits(model, tolerance):
    assert row_errors(Calls(model).logits(ROWS), Oracle(model).run(model.step.ops, ROWS)).max() < tolerance


def check_streams(model, tolerance):
    calls = Calls(model)
    for name, value, argument in (("residual", model.step.residual, 999), ("hidden", model.step.head.x, 0)):
        made = next(at for at, op in enumerate(model.step.ops) if value in ir.outputs(op))
        expected = Oracle(model).run(model.step.ops[: made + 1], ROWS)
        assert row_errors(calls(name, ROWS, argument), expected).max() < tolerance


def check_rewinding(model, threads=2):
    """Going on from any guess gives the same bits."""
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


def check_drafts(model, tolerance):
    calls, oracle, rows = Calls(model), Oracle(model, 2), [ROWS[30], Row(9, 1, 12)]
    prompts = ROWS[:30] + sequence_rows(TOKENS[40:52], 1)
    calls.logits(prompts)
    oracle.run(model.step.ops, prompts)
    first, drafts = calls("draft_logits", rows), calls("draft", rows, abi.MAX_DRAFT, 41)
    for drafted, tokens in enumerate(drafts):
        expected = oracle.run(model.step.draft, rows, drafted=drafted)
        assert drafted or row_errors(first, expected).max() < tolerance
        assert tokens.tolist() == expected[:, :41].argmax(1).tolist()
        rows = [Row(token, row.slot, row.position + 1) for token, row in zip(tokens, rows, strict=True)]
    np.testing.assert_array_equal(calls.logits(ROWS[30:40]), Calls(model).logits(ROWS[:40])[30:])


def sampling_record(steps):
    """Penalties, and biases for the three tokens that a draft may have, so that many drafts are right."""
    floats = np.array([1.0, 1, 0, 1.01, 0.01, 0.01], np.float32).view(np.int32)
    draws = np.random.default_rng(1).random(steps, np.float32).view(np.int32)
    biases = [word for token in range(3) for word in (token, np.float32(40).view(np.int32))]
    return np.array([[*floats, 0, 20, 21, 3, *draws, *TOKENS[:21], *biases]])


def check_rounds(model, rows, sampled, threads=2):
    """They give the plain answer, and leave the same state."""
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


def check_that_rounds_refuse_a_gap(model):
    answer = Calls(model)("speculate", [ROWS[0], ROWS[2]], 4, VOCAB, NO_STOP, NO_RECORDS, -1)
    assert (answer == abi.BAD_ROW).all()


def check_sparse(model, tolerance):
    errors = row_errors(Calls(model).logits(LONG_ROWS), Oracle(model).run(model.step.ops, LONG_ROWS))
    dense = model.step.attentions[0].dense_positions
    assert errors[:dense].max() < tolerance
    # A rounded key can swap two blocks whose scores are close.
    assert np.quantile(errors[dense:], 1 if model.step.cache_type == "f32" else 0.7) < tolerance


def check_tower(model, tolerance):
    calls, lengths = Calls(model), [420, 6, 36]
    floats = np.random.default_rng(0).standard_normal((sum(lengths), 99), np.float32)

    def encode(lengths, floats=floats):
        module = calls.module
        tokens = module.upload(np.zeros((2, sum(lengths)), np.int32))
        given = module.upload(np.array(lengths)), calls.upload(floats, rt.HalElementType.FLOAT_32)
        return module.download(module.call("encode", tokens, *given))

    rows = [(0, text, position, 0) for text, length in enumerate(lengths) for position in range(length)]
    expected = Oracle(model).run(model.step.ops, rows, given=torch.tensor(floats).double())
    assert row_errors(encode(lengths), expected).max() < tolerance
    assert (encode([419, 7, 36]).view(np.int32) == abi.BAD_ROW).all()
    with pytest.raises(DeviceError, match="99 floats"):
        encode(lengths, floats[1:])


def check_rows_of_images(model, tolerance):
    random = np.random.default_rng(0)
    calls, oracle, details = Calls(model), Oracle(model), np.zeros((DETAILED_ROWS, DETAIL_WORDS), int)
    details[:, : Detail.AHEAD] = random.integers(-50, 50, (DETAILED_ROWS, 3))
    for start, end in ((3, 20), (21, 500)):
        details[start:end, Detail.AHEAD] = np.arange(end - start)[::-1]
        details[start:end, Detail.GIVEN] = random.integers(1, DETAILED_ROWS + 1, end - start)
    details[0, Detail.AHEAD], details[505:] = 300, 0
    calls.logits(LONG_ROWS[:100])
    oracle.run(model.step.ops, LONG_ROWS[:100])
    calls.describe(details[:505], GIVEN)
    rows = LONG_ROWS[100 : 100 + DETAILED_ROWS]
    expected = oracle.run(model.step.ops, rows, details=torch.tensor(details), given=torch.tensor(GIVEN))
    assert row_errors(calls.logits(rows), expected).max() < tolerance


def check_that_bad_details_are_refused(model):
    calls = Calls(model)
    for word, values in ((Detail.AHEAD, (-1, 2, 3)), (Detail.GIVEN, (-1, DETAILED_ROWS + 1))):
        for value in values:
            calls.describe(np.eye(1, DETAIL_WORDS, word, int) * value, GIVEN)
            assert calls("prefill", [*ROWS[:2], (0, 1, 0)])[0] == abi.BAD_ROW
