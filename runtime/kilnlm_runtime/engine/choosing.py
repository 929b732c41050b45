"""Gets the next tokens of some rows: from the module's `choose`, or on the host with stock kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.engine import Engine, Row
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.results import TokenLogprob
from kilnlm_runtime.generation.sampling import Sampler, log_probabilities


class Choice(NamedTuple):
    """How one row's token is to be chosen."""

    sampler: Sampler | None = None
    mask: np.ndarray | None = None
    alternatives: int | None = None  # None for no log-probabilities
    ahead: Sequence[int] = ()  # drafted tokens that the sampler has not seen; only for the module's `choose`


class Chosen(NamedTuple):
    token: int  # or `abi.NOT_FINITE`
    logprob: TokenLogprob | None = None


def choose(
    engine: Engine, rows: Sequence[Row], choices: Sequence[Choice], steps: int = 1, stop: Sequence[int] = ()
) -> list[list[Chosen]]:
    """For each of the last rows, which `choices` are for, its tokens in up to `steps` steps."""
    if "choose" in engine.plan.entry_points:
        return _in_module(engine, rows, choices, steps, stop)
    if all(not choice.sampler and choice.mask is None and choice.alternatives is None for choice in choices):
        if len({row.slot for row in rows}) == len(rows) == len(choices):
            tokens = engine.decode(rows, steps, stop, checked=False)
            return [list(map(Chosen, column)) for column in tokens.T.tolist()]
        if len(choices) == 1:
            return [[Chosen(engine.prefill(rows))]]
    logits = engine.logits(rows, len(choices), checked=False)
    return [[choose_on_host(*pair)] for pair in zip(logits, choices, strict=True)]


def choose_in_rounds(
    engine: Engine, row: Row, choice: Choice, drafts: int, steps: int, vocabulary: int, stop: Sequence[int]
) -> tuple[list[Chosen], int]:
    """As `choose` for one row with no mask, through the module's `speculate`. Returns its rounds too."""
    alternatives = -1 if choice.alternatives is None else min(choice.alternatives, engine.vocab)
    words, rounds = engine.speculate(
        row, drafts, steps, vocabulary, stop, _records([choice], steps), alternatives
    )
    return _read(words, choice.alternatives), rounds


def _records(choices: Sequence[Choice], steps: int) -> list[np.ndarray]:
    if not any(choice.sampler for choice in choices):
        return []
    return [(choice.sampler or Sampler(Options(), ())).record(steps, choice.ahead) for choice in choices]


def _in_module(
    engine: Engine, rows: Sequence[Row], choices: Sequence[Choice], steps: int, stop: Sequence[int]
) -> list[list[Chosen]]:
    masks = []
    if any(choice.mask is not None for choice in choices):
        anything = np.full(abi.mask_words(engine.vocab), -1, np.int32)
        masks = [anything if choice.mask is None else choice.mask for choice in choices]
    most = max(-1 if choice.alternatives is None else choice.alternatives for choice in choices)
    words = engine.choose(
        rows, len(choices), steps, stop, _records(choices, steps), masks, min(most, engine.vocab)
    )
    return [
        _read(own, choice.alternatives) for own, choice in zip(words.swapaxes(0, 1), choices, strict=True)
    ]


def _read(words: np.ndarray, alternatives: int | None) -> list[Chosen]:
    if alternatives is None:
        return list(map(Chosen, words[:, 0].tolist()))
    run = []
    for (token, *others), (own, *theirs) in zip(
        words[:, ::2].tolist(), words[:, 1::2].view(np.float32).tolist(), strict=True
    ):
        run.append(
            Chosen(token, TokenLogprob(token, own, tuple(zip(others, theirs, strict=True))[:alternatives]))
        )
    return run


def choose_on_host(logits: np.ndarray, choice: Choice) -> Chosen:
    if not np.isfinite(logits).all():
        return Chosen(abi.NOT_FINITE)
    allowed = logits
    if choice.mask is not None:
        bits = np.unpackbits(choice.mask.view(np.uint8), count=len(logits), bitorder="little")
        allowed = np.where(bits, logits, -np.inf)
    token = choice.sampler(allowed) if choice.sampler else int(allowed.argmax())
    return Chosen(
        token, None if choice.alternatives is None else log_probabilities(logits, token, choice.alternatives)
    )
