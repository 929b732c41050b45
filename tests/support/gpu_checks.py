"""What the GPU suite holds a module to."""

import numpy as np

from kilnlm_runtime.bundle.state import UNIT
from kilnlm_toolchain.benchmark.agreement import shortfalls

TOKENS = np.random.default_rng(1).integers(0, 300, 64).tolist()
MAX_KL = 2e-4
NEAR_TIE = 0.05  # between logits


def assert_greedy(built, prompt, tokens):
    logits = built.reference.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert shortfalls(logits, tokens).max() < NEAR_TIE


def scratch_of(engine):
    """A state's bytes before its pool, most of which has no memory."""
    module = engine.module
    bare = module.call("new_pool", 0, 0)
    whole = module.size_of(bare) // UNIT
    return module.download(module.call("copy_pages", engine.slots.pool.state, 0, 0, whole, bare))
