"""Cuts the same work into calls in random ways. A row's logits must not change by a bit."""

import numpy as np

from kilnlm_runtime.engine.engine import sequence_rows

_SIZES = (1, 1, 1, 2, 3, 5, 8, 9, 17, 40, 70, 150, 256)


def assert_any_cut_gives_the_same_bits(engine_with, longest, rounds=4):
    """`engine_with(threads)` makes an engine. The reference has one thread, and one row in each call."""
    alone, random = engine_with(1), np.random.default_rng(0)
    lengths = (longest, longest // 3 + 1, min(longest, 3))
    texts = [random.integers(0, alone.vocab, length).tolist() for length in lengths]
    expected = [np.concatenate([alone.logits([row]) for row in sequence_rows(text)]) for text in texts]
    for threads in range(1, rounds + 1):
        engine, slots = engine_with(threads), random.permutation(5)[:3].tolist()
        engine.reserve(5)
        left = {slot: sequence_rows(text, slot) for slot, text in zip(slots, texts, strict=True)}
        while any(left.values()):
            rows, most = [], random.choice(_SIZES)
            for slot in random.choice(slots, random.integers(1, 5)).tolist():
                count = random.choice([1, most])
                rows, left[slot] = rows + left[slot][:count], left[slot][count:]
            if rows:
                last = int(random.choice([len(rows), random.integers(len(rows)) + 1]))
                wanted = [expected[slots.index(row.slot)][row.position] for row in rows[-last:]]
                np.testing.assert_array_equal(engine.logits(rows, last), wanted, f"{threads} threads, {rows}")
