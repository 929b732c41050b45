"""Holds a module's sampler to the Python one, which test_sampling.py holds to transformers."""

import copy

from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler

PROMPT, STEPS = [5, 9, 9, 77, 299], 200
SETTINGS = [
    {},
    {"temperature": 0.05},
    {"temperature": 1.7, "top_k": 40},
    {"top_k": 1},
    {"top_k": 10**12},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"min_p": 0.05},
    {"top_k": 20, "min_p": 0.3},
    {"top_p": 0.95, "min_p": 0.1},
    {"temperature": 0.0, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.1},
    {"frequency_penalty": -0.02, "logit_bias": {0: 4.0, 299: 3.0, 7: -100.0}},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.4},
]


def nearly_drawn(sampler, logits):
    """A module sums in f32, so a draw at a token's very edge may fall either way. One was 4e-7 from it."""
    for error in (-1e-6, 1e-6):
        nudged = copy.deepcopy(sampler)
        nudged._draws[0] += error
        yield nudged(logits)


def check_each_draw(engine, settings):
    options = [Options(**{"temperature": 1.0, "seed": 3} | settings), Options(temperature=0.9, seed=4)]
    samplers = [Sampler(each, PROMPT) for each in options]
    for slot in range(2):
        engine.prefill(sequence_rows(PROMPT[:-1], slot))
    rows = [Row(PROMPT[-1], slot, len(PROMPT) - 1) for slot in range(2)]
    chosen = engine.decode(rows, STEPS, records=[sampler.record(STEPS) for sampler in samplers])
    assert chosen.shape == (STEPS, 2)
    # The same rows again, as others would round in other ways.
    for tokens in chosen.tolist():
        for sampler, token, logits in zip(samplers, tokens, engine.logits(rows), strict=True):
            assert token == sampler(logits) or token in nearly_drawn(sampler, logits)
            sampler.observe(token)
        rows = [Row(token, row.slot, row.position + 1) for token, row in zip(tokens, rows, strict=True)]
