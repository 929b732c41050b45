"""Damaged copies of a JSON document, for property tests."""

import copy
import json

from hypothesis import strategies as st

_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("../x")
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def mutations(draw, document):
    """The document's bytes, with one value replaced, removed or renamed, or some bytes overwritten."""
    kind = draw(st.sampled_from(["replace", "replace", "remove", "rename", "bytes"]))
    if kind == "bytes":
        data = json.dumps(document).encode()
        at = draw(st.integers(0, len(data)))
        return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]
    parent = document = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 3))):
            break
        parent = parent[key]
    if kind == "replace":
        parent[key] = draw(_VALUES)
    else:
        value = parent.pop(key)
        if kind == "rename" and isinstance(parent, dict):
            parent[draw(st.text(max_size=8) | st.just("../x"))] = value
    return json.dumps(document).encode()
