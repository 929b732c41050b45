"""Drafts change how many steps an answer takes, and nothing else."""

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.engine.speculation.costs import StepCosts
from kilnlm_runtime.engine.speculation.drafters import SuffixDrafter
from tests.support.float_reference import reference_of
from tests.support.made_up_costs import set_costs
from tests.support.tiny_models import write_tiny

PROMPT = [97, 98, 99, 98, 97, 99] * 3
# A random model repeats itself only if it has few tokens to choose from.
FEW = {"logit_bias": {97: 30.0, 98: 30.0, 99: 28.0}, "ignore_eos": True}


@pytest.fixture
def row_cost(monkeypatch):
    """Sets a made-up machine's cost of a drafted row, so that no test depends on this one's."""
    set_costs(monkeypatch)
    return lambda cost: set_costs(monkeypatch, cost)


@pytest.fixture(scope="module", params=["windowed_bundle", "recurrent_bundle"])
def model(request):
    return kilnlm.load(request.getfixturevalue(request.param), threads=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "seed": 2, "top_p": 0.9},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.01, "presence_penalty": 1},
        {"logprobs": 2},
        {"regex": "(a+b?c{2}|ba)+", "temperature": 1.0, "seed": 1},
    ],
    ids=str,
)
def test_the_answer_is_the_same(model, row_cost, options):
    plain, drafted = (model.generate(PROMPT, 300, speculate=on, **FEW, **options) for on in (False, True))
    assert (drafted.tokens, drafted.text) == (plain.tokens, plain.text)
    assert (
        plain.timings.drafted_tokens == 0 < drafted.timings.accepted_tokens <= drafted.timings.drafted_tokens
    )
    assert drafted.timings.decode_tokens == plain.timings.decode_tokens
    for ours, theirs in zip(drafted.logprobs or [], plain.logprobs or [], strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_batches_streams_and_stop_strings(model, row_cost):
    prompts, options = [PROMPT[:n] for n in range(3, 18)], FEW | {"temperature": 0.5, "seed": 1}
    plain, drafted = (model.generate_batch(prompts, 80, speculate=on, **options) for on in (False, True))
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert sum(0 < each.timings.accepted_tokens < each.timings.drafted_tokens for each in drafted) > 10
    text = plain[-1].text
    assert (
        "".join(model.stream(prompts[-1], 80, stop=text[50:62], **options)) == text.partition(text[50:62])[0]
    )


def test_sampled_tokens_keep_their_distribution(windowed_bundle, windowed_gguf, row_cost):
    """Answers of four tokens out of two, against the reference's own probabilities."""
    model, reference = kilnlm.load(windowed_bundle, threads=1), reference_of(windowed_gguf)
    options = {"logit_bias": {97: 100.0, 98: 100.0}, "temperature": 2.0}
    results = [model.generate(PROMPT, 4, seed=seed, **options) for seed in range(1200)]
    assert sum(each.timings.accepted_tokens for each in results) > 200
    statistic = 0
    for answer in (np.array(bits) + 97 for bits in np.ndindex(2, 2, 2, 2)):
        logits = reference([*PROMPT, *answer[:-1]])[-4:, 97:99] / 2
        chance = np.exp((logits - np.logaddexp.reduce(logits, 1, keepdims=True))[range(4), answer - 97].sum())
        seen = sum(each.tokens == answer.tolist() for each in results)
        statistic += (seen - 1200 * chance) ** 2 / (1200 * chance)
    assert statistic < 37.7  # chi-squared with 15 degrees of freedom, at 0.001


def test_nothing_is_drafted_where_a_row_costs_a_step(model, row_cost):
    row_cost(1.0)
    assert model.generate(PROMPT, 200, **FEW).timings.drafted_tokens == 0


def test_drafts_that_fail_get_rare(model, row_cost):
    row_cost(0.15)
    result = model.generate(list(range(256)), 1000, temperature=100, seed=0, ignore_eos=True)
    assert result.timings.drafted_tokens < 15


def test_a_draft_model_is_used_while_it_is_right(tiny_bundle, tmp_path, row_cost):
    stranger = kilnlm.export(write_tiny(tmp_path / "other.gguf", seed=9), tmp_path / "other")
    plain = kilnlm.load(tiny_bundle).generate("kiln", 200, ignore_eos=True, speculate=False)
    row_cost(0.1)
    twin, other = (
        kilnlm.load(tiny_bundle, draft=d).generate("kiln", 200, ignore_eos=True)
        for d in (tiny_bundle, stranger)
    )
    assert twin.tokens == other.tokens == plain.tokens
    assert twin.timings.accepted_tokens > 170
    assert other.timings.drafted_tokens < 120


def test_the_latest_of_the_longest_matches_is_continued():
    drafter, history = SuffixDrafter(), [1, 2, 3, 7, 8, 0, 1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3]
    drafter.odds(history)
    assert drafter.draft(history, 3, 0) == [4, 5, 9]


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ([99], [7, 8, 9]),
        ([99, 7], [8, 9, 99]),
        ([98, 99, 6], [7, 8, 9]),
        ([9], [6, 10, 11]),
        ([98, 99, 7, 8], [9, 98, 99]),
        ([99, 7, 8, 9, 6, 10], [11, 20, 21]),
    ],
    ids=["replaced", "replaced again", "inserted", "cut", "replaced by two", "taken back"],
)
def test_the_place_is_kept_through_an_edit(edited, expected):
    drafter, history = (
        SuffixDrafter(),
        [1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 10, 11, *range(20, 30), 9, 0, 1, 2, 3, 4, 5],
    )
    drafter.odds(history)
    drafter.odds(history + edited)
    assert drafter.draft(history + edited, 3, 0) == expected


def test_costs_follow_what_is_measured():
    costs = StepCosts()
    for drafted, seconds in [(0, 0.1), (0, 5.0), *[(0, 0.1)] * 6, *[(4, 0.3)] * 8]:
        costs.record(1, drafted, seconds)
    assert costs.plain(1) == pytest.approx(0.1, rel=0.05)
    assert [costs.ratio(1, drafted) for drafted in (2, 4, 8)] == pytest.approx([2, 3, 5], rel=0.05)


def test_one_slow_step_does_not_end_drafting():
    costs = StepCosts()
    for drafted, seconds in [(0, 0.1), (1, 0.5)]:
        costs.record(1, drafted, seconds)
    assert costs.ratio(1, 1) > 1.8 and costs.ratio(1, 15) < 4
    for _ in range(250):
        costs.record(1, 0, 0.1)
    assert costs.ratio(1, 1) < 1.25


@pytest.mark.parametrize("budget", [1, 2, 17, 200])
def test_the_modules_own_generate_gives_the_plain_tokens(tmp_path_factory, budget):
    """Its output matrix has few large rows, so that it repeats itself, though not for ever."""
    folder = tmp_path_factory.mktemp("repeats")
    loud = np.where(np.isin(np.arange(300), [97, 98, 99, 100]), 8, 0)[:, None]
    gguf = write_tiny(folder / "model.gguf", tensors={"output.weight": lambda usual: usual * (1 + loud)})
    model = kilnlm.load(kilnlm.export(gguf, folder / "bundle"))
    module = model.engine.module
    for prompt in (PROMPT, PROMPT[:1], [98] * 40, [*PROMPT, 99, 100] * 2):
        plain = model.generate(prompt, budget, speculate=False)
        tokens = module.download(module.call("generate", module.upload(np.array(prompt)), budget)).tolist()
        assert tokens == plain.tokens + [257] * (plain.finish_reason == "stop")
