"""How `verify` calls a module. Kernels differ for one row, a few and many, so each has its turn.

Each run starts at position 0 and only goes forward, which every kind of cache allows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_toolchain.ir.step import Attend, Step

Call = Callable[[list[Row]], np.ndarray]

_FEW_ROWS = (5, 2, 8)  # in one call
_BATCH_ROWS = 17  # at most: more than any kernel for a few rows takes
_BATCH_STEPS = 4
_DRAFTS, _DRAFT_STEPS = 16, 3


def greedy(engine: Engine, prompt: list[int], steps: int) -> list[int]:
    if "decode" not in engine.plan.entry_points:
        tokens = list(prompt)
        for _ in range(steps):
            tokens.append(int(engine.redecode(tokens)[-1]))
        return tokens[len(prompt) :]
    tokens = [engine.prefill(sequence_rows(prompt))]
    while len(tokens) < steps:
        row = Row(tokens[-1], 0, len(prompt) + len(tokens) - 1)
        tokens += engine.decode([row], steps - len(tokens))[:, 0].tolist()
    return tokens


def generate(engine: Engine, prompt: list[int], steps: int) -> list[int]:
    """By the module's own loop."""
    answer = engine.slots.call_stateless("generate", engine.module.upload(np.array(prompt)), steps)
    return engine.module.download(answer).tolist()


def redecode_cached(engine: Engine, tokens: list[int]) -> np.ndarray:
    """The successors, after two calls on shorter texts. Padding hides those of any final zeros but one."""
    for length in (len(tokens) // 2, len(tokens) - 1, len(tokens)):
        padded = np.array([tokens[:length] + [0] * (engine.seq - length)])
        successors = engine.module.download(
            engine.module.call("redecode_cached", engine.module.upload(padded))
        )
    return successors[: min(len(tokens), len(np.trim_zeros(tokens, "b")) + 1)]


def in_mixed_calls(call: Call, tokens: list[int], prompt: int) -> Iterator[tuple[str, range, np.ndarray]]:
    """Each kind of call, with the positions that it took and their results."""
    rows, start = sequence_rows(tokens), 0
    for kind, sizes in (("a prompt", [prompt]), ("a few rows", _FEW_ROWS), ("single rows", [1] * len(rows))):
        cuts = sorted({min(cut, len(rows)) for cut in itertools.accumulate(sizes, initial=start)})
        if results := [call(rows[a:b]) for a, b in itertools.pairwise(cuts)]:
            yield kind, range(start, cuts[-1]), np.concatenate(results)
        start = cuts[-1]


def residuals(engine: Engine, tokens: list[int], prompt: int, short: int, ops: int) -> np.ndarray:
    """After so many ops: in mixed calls for the first `short` tokens, and then in one."""
    call = partial(engine.residual, ops=ops)
    parts = [values for _, _, values in in_mixed_calls(call, tokens[:short], prompt)]
    rest = sequence_rows(tokens)[short:]
    return np.concatenate([*parts, call(rest)] if rest else parts)


def at_the_end(engine: Engine, tokens: list[int], count: int) -> np.ndarray:
    """The logits of the last `count` positions: half from a prefill, and half one by one."""
    rows, single = sequence_rows(tokens), count // 2
    prefilled = engine.logits(rows[: len(rows) - single], last=count - single)
    return np.concatenate([prefilled, *(engine.logits([row]) for row in rows[len(rows) - single :])])


def draft_places(step: Step, length: int) -> list[range]:
    """Spread over a text, up to its end. To an assistant, each call of `draft_logits` begins a new draft."""
    count = 1 if any(isinstance(op, Attend) and not op.k for op in step.draft) else _DRAFT_STEPS
    starts = np.linspace(1, length - count, _DRAFTS, dtype=int).tolist() if length > count else []
    return [range(start, start + count) for start in sorted(set(starts))]


def drafts(engine: Engine, tokens: list[int], places: Sequence[range]) -> np.ndarray:
    """The head's logits. At each of `places`, it takes the text's own tokens as its draft."""
    rows, done, logits = sequence_rows(tokens), 0, []
    for positions in places:
        engine.prefill(rows[done : positions.start])
        logits += [engine.draft_logits([rows[position]]) for position in positions]
        done = positions.start
    return np.concatenate(logits)


def in_a_batch(engine: Engine, tokens: list[int]) -> tuple[list[int], np.ndarray, list[int], np.ndarray]:
    """Some positions and their logits, then some more and their greedy successors. It takes 4 tokens.

    Every other slot holds `tokens`, each to another length. Those between hold other text, unjudged.
    """
    count, steps = min(engine.plan.batch, _BATCH_ROWS), min(_BATCH_STEPS, len(tokens) - 2)
    engine.reserve(count)
    decoy = [(token + 1) % engine.vocab for token in reversed(tokens)]
    texts = [decoy if slot % 2 else tokens for slot in range(count)]
    lengths = [1 + 2 * slot % (len(tokens) - steps - 1) for slot in range(count)]
    engine.prefill([row for n in range(count) for row in sequence_rows(texts[n][: lengths[n]], slot=n)])
    *first, last = (
        [Row(texts[slot][length + step], slot, length + step) for slot, length in enumerate(lengths)]
        for step in range(steps + 1)
    )
    logits = np.concatenate([engine.logits(rows)[::2] for rows in first])
    positions = [row.position for rows in first for row in rows[::2]]
    return positions, logits, [row.position for row in last[::2]], engine.decode(last)[0, ::2]
