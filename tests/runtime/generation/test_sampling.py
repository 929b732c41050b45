import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.answers.markers import Markers
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.generation.options import Options, checked_options
from kilnlm_runtime.generation.sampling import Sampler, log_probabilities

DRAWS = 2000


def choose(sampler, logits):
    sampler.observe(token := sampler(logits))
    return token


def random_logits(size, spread=4.0):
    return np.random.default_rng(size).normal(0, spread, size).astype(np.float32)


def transformers_probabilities(logits, options, prompt):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(options.temperature)),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ]
    scores = torch.from_numpy(logits).double()[None]
    for step in steps:
        scores = step(torch.tensor([prompt]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(("size", "spread"), [(7, 1.0), (259, 3.0), (5003, 4.0), (2500, 0.1)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.05},
        {"temperature": 1.7, "top_k": 40},
        {"top_k": 1},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"top_k": 20, "min_p": 0.3},
        {"top_p": 0.95, "min_p": 0.1},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings, size, spread):
    """Evenly spaced draws in place of random ones give each token its probability to within one draw."""
    logits, options = random_logits(size, spread), Options(**{"temperature": 1.0} | settings)
    prompt, counts = [int(logits.argmax()), int(logits.argmin())], np.zeros(size)
    sampler = Sampler(options, prompt)
    for draw in (np.arange(DRAWS) + 0.5) / DRAWS:
        sampler._draws.appendleft(draw)
        counts[sampler(logits)] += 1
    expected = transformers_probabilities(logits, options, prompt)
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(counts / DRAWS, expected, atol=1.01 / DRAWS)


def test_equal_logits_all_get_drawn():
    sampler = Sampler(Options(temperature=1.0, top_p=0.5, seed=0), [0])
    assert {choose(sampler, np.zeros(8, np.float32)) for _ in range(200)} == {0, 1, 2, 3}


def test_a_seed_repeats_and_another_differs():
    def tokens(seed):
        sampler = Sampler(Options(temperature=1.0, seed=seed), [0])
        return [choose(sampler, random_logits(300, 1.0)) for _ in range(20)]

    assert tokens(-1) == tokens(-1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_penalties_and_bias_follow_their_formulas():
    logits, prompt = random_logits(400, 0.3), [3, 3, 5]
    options = Options(
        repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.1, logit_bias={7: 2.0}
    )
    sampler, counts, original = Sampler(options, prompt), np.zeros(400), logits.copy()
    for _ in range(300):
        seen = (counts > 0) | np.isin(np.arange(400), prompt)
        expected = np.where(seen, np.where(logits > 0, logits / 1.3, logits * 1.3), logits)
        expected = expected - 0.4 * (counts > 0) - 0.1 * counts + 2.0 * (np.arange(400) == 7)
        token = choose(sampler, logits)
        assert token == expected.argmax()
        counts[token] += 1
    assert np.count_nonzero(counts) > 64
    np.testing.assert_array_equal(logits, original)


def test_a_penalty_window_forgets_in_the_module_as_on_the_host(tiny_bundle):
    model, prompt = kilnlm.load(tiny_bundle), list(range(10, 20))
    options = {"repetition_penalty": 1.5, "presence_penalty": 2.0, "ignore_eos": True}
    tokens = model.generate(prompt, 60, penalty_window=4, **options).tokens
    sampler = Sampler(Options(penalty_window=4, **options), prompt)
    assert [choose(sampler, row) for row in model.logits(prompt + tokens)[9:-1]] == tokens
    assert tokens != model.generate(prompt, 60, **options).tokens


@pytest.mark.parametrize("alternatives", [0, 1, 20])
def test_log_probabilities(alternatives):
    logits = random_logits(5003)
    expected = torch.from_numpy(logits).double().log_softmax(0)
    entry = log_probabilities(logits, 11, alternatives)
    assert entry.logprob == pytest.approx(expected[11].item(), abs=1e-5)
    assert [token for token, _ in entry.top] == expected.topk(alternatives).indices.tolist()
    assert [value for _, value in entry.top] == pytest.approx(
        expected.topk(alternatives).values.tolist(), abs=1e-5
    )


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_do_not_depend_on_token_borders(pieces, stops):
    markers, passed, held, found, whole = Markers(stops), "", "", None, "".join(pieces)
    for piece in pieces:
        if found is None:
            held += piece
            found = markers.find(held)
            cut = markers.settled(held) if found is None else found
            passed, held = passed + held[:cut], held[cut:]
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert (found is not None) == bool(ends)
    if ends:
        assert passed == min((whole[: ends[0]].removesuffix(stop) for stop in stops), key=len)
    else:
        assert passed + held == whole


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 0.5},
        {"max_tokens": -1},
        {"stop": [""]},
        {"mode": "fast"},
        {"logit_bias": {1: 1000}},
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(given):
    with pytest.raises(UsageError, match=next(iter(given))):
        checked_options(given)


def test_numpy_scalars_are_options_too():
    assert checked_options({"max_tokens": np.int64(3), "top_p": np.float32(0.5)}) == Options(3, top_p=0.5)
