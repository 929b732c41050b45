"""What the GPU suite holds a module to."""

import numpy as np

from kilnlm_toolchain.benchmark.agreement import shortfalls

TOKENS = np.random.default_rng(1).integers(0, 300, 64).tolist()
MAX_KL = 2e-4
NEAR_TIE = 0.05  # between logits


def assert_greedy(built, prompt, tokens):
    logits = built.reference.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert shortfalls(logits, tokens).max() < NEAR_TIE
