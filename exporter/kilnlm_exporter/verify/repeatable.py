"""Runs one seeded request in different company. Its log-probabilities must be the same to the bit."""

from collections.abc import Iterator

from kilnlm_runtime.model import Model

_TOKENS = 12
_OTHERS = 10  # more than a GPU's kernels for a few rows take


def departures(model: Model, text: list[int]) -> Iterator[str]:
    """The ways of running it that change the answer. `text` has at least 4 tokens."""
    count = min(_TOKENS, len(text) // 2)
    prompt, decoy = text[:-count], text[::-1]
    options: dict = {"seed": 1, "temperature": 0.3, "logprobs": 5, "ignore_eos": True}
    alone = model.generate(prompt, count, speculate=False, **options)
    others = [decoy[: 1 + 7 * index % len(prompt)] for index in range(_OTHERS)]
    if model.generate_batch([*others, prompt], count, **options)[-1].logprobs != alone.logprobs:
        yield "in a batch"
    # The earlier request's answer becomes part of a prompt, as in a chat.
    start = prompt[: len(prompt) // 2 + 1]
    answer = model.generate(start, count, reuse_prefix=True, **options).tokens
    longer = (start + answer)[: len(prompt)]
    fresh, reusing = (model.generate(longer, count, reuse_prefix=reuse, **options) for reuse in (False, True))
    if fresh.logprobs != reusing.logprobs:
        yield "after a reused prefix"
