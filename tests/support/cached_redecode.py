"""Sequences of edits to a text, under which `redecode_cached` must follow `redecode`."""

import numpy as np
from hypothesis import strategies as st

from kilnlm_runtime.bundle import abi

_TOKENS = st.one_of(st.just(0), st.integers(1, 255))


def edits(seq):
    """(tokens to keep, or None for all; tokens to add; whether what was cut off follows again)."""
    added = st.one_of(st.lists(_TOKENS, max_size=2), st.lists(_TOKENS, min_size=seq // 2, max_size=seq))
    return st.tuples(st.one_of(st.none(), st.integers(0, seq)), added, st.booleans())


def check_edits(changes, seq, call):
    text, covered = [], 0
    for keep, added, rejoin in changes:
        before, at = text, len(text) if keep is None else keep
        text = (text[:at] + added + (text[at + len(added) :] if rejoin else []))[:seq]
        padded = text + [0] * (seq - len(text))
        cached, stateless = call("redecode_cached", padded), call("redecode", padded)
        promised = min(len(np.trim_zeros(text, "b")) + 1, seq)
        if text == [*before, 0] and len(before) <= covered:  # as when the model itself gave that 0
            promised = max(promised, len(text))
        covered = int(np.count_nonzero(cached != abi.NO_TOKEN))
        assert covered >= promised
        assert cached[:covered].tolist() == stateless[:covered].tolist()
