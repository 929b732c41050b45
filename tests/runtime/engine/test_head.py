"""A model's own head drafts, and the answer stays the same to the bit."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.engine import pool
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.engine.speculation.head import Head, HeadDrafter
from tests.support.disturbed_jobs import check_seeded_jobs
from tests.support.made_up_costs import WAYS, calls_of, set_costs, trust_the_head
from tests.support.tiny_models import write_tiny_qwen4

LENGTH = 150


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from tests.support.trained_head import PROMPT, STORY, write_trained_with_head

    folder = tmp_path_factory.mktemp("trained")
    bundle = kilnlm.export(write_trained_with_head(folder), folder / "bundle", graphs=["kv"])
    return SimpleNamespace(bundle=bundle, prompt=PROMPT, story=STORY, rest=STORY[len(PROMPT) :][:LENGTH])


@pytest.fixture
def model(trained):
    return kilnlm.load(trained.bundle, threads=1)


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    set_costs(monkeypatch, way=request.param)
    return request.param


def test_most_of_a_trained_models_tokens_come_from_its_head(model, trained, way, monkeypatch):
    calls = calls_of(model, monkeypatch)
    result = model.generate(trained.prompt, LENGTH)
    assert result.text == trained.rest and way in calls
    assert 0.65 * LENGTH < result.timings.accepted_tokens < result.timings.drafted_tokens
    assert calls.count("choose") + calls.count("speculate") < (8 if way == "speculate" else 50)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0, "seed": 2, "top_p": 0.95},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 1},
        {"repetition_penalty": 2.5, "penalty_window": 5},
        {"stop": "MORNING"},
        {"stop_token_ids": [ord("Z")]},
        {"regex": "[A-Y ,.]+", "temperature": 1.0, "seed": 1},
    ],
    ids=str,
)
def test_the_answer_is_the_same_to_the_bit(model, trained, way, options):
    plain, drafted = (
        model.generate(trained.prompt, LENGTH, speculate=on, logprobs=2, **options) for on in (False, True)
    )
    assert (drafted.text, drafted.logprobs) == (plain.text, plain.logprobs)
    assert drafted.timings.decode_tokens == plain.timings.decode_tokens > drafted.timings.accepted_tokens > 0


def test_a_later_turn_goes_on_from_a_drafted_answer(model, trained, way):
    first = model.generate(trained.prompt, LENGTH, stop_token_ids=[ord("Z")], reuse_prefix=True)
    longer = [*first.prompt_tokens, *first.tokens, ord("Z")]
    again, fresh = (model.generate(longer, 20, reuse_prefix=on, logprobs=1) for on in (True, False))
    assert again.timings.cached_tokens == len(longer) - 1 and again.logprobs == fresh.logprobs


def test_one_call_drafts_for_a_batch(model, trained, monkeypatch):
    set_costs(monkeypatch, row=0.001, head=0.001)
    sizes, draft = [], model.engine.draft
    monkeypatch.setattr(
        model.engine, "draft", lambda rows, *rest: sizes.append(len(rows)) or draft(rows, *rest)
    )
    results = model.generate_batch([trained.story[: 10 + n] for n in range(11)], 100)
    assert [each.text for each in results] == [trained.story[10 + n :][:100] for n in range(11)]
    assert sizes[:2] == [8, 3] and all(each.timings.accepted_tokens > 50 for each in results)


def test_a_wrong_guess_costs_neither_a_copy_nor_a_replay(model, trained, monkeypatch):
    set_costs(monkeypatch)
    monkeypatch.setattr(pool.Pool, "copy", lambda *_: pytest.fail("a page was copied"))
    counts, choose = [], model.engine.choose
    monkeypatch.setattr(
        model.engine, "choose", lambda rows, *rest: counts.append(len(rows)) or choose(rows, *rest)
    )
    timings = model.generate(trained.prompt, LENGTH).timings
    wrong = timings.drafted_tokens - timings.accepted_tokens
    assert wrong > 20 and sum(counts) == len(trained.prompt) + LENGTH - 1 + wrong


def test_the_context_fills_to_its_last_position(trained, way):
    result = kilnlm.load(trained.bundle, threads=1, context=90).generate(trained.prompt, None)
    assert result.context_full and result.text == trained.story[len(trained.prompt) : 90]


def test_a_head_that_fails_or_is_slow_is_soon_left_alone(model, trained, way, monkeypatch):
    set_costs(monkeypatch, 0.15, way, 0.1)
    noise = {"temperature": 100, "seed": 0, "ignore_eos": True}
    model.generate("A", 100, **noise)
    assert model.generate("A", 150, **noise).timings.drafted_tokens < 40
    set_costs(monkeypatch, 0.3, way, 0.8)
    calls = calls_of(model, monkeypatch)
    assert model.generate(trained.prompt, LENGTH).text == trained.rest and not WAYS.keys() & calls


def test_a_slow_first_step_does_not_mislead_for_long(model, trained, monkeypatch):
    """On a made-up clock, where a row or a head's step takes a plain step, so no draft can gain."""
    now, step = [0.0], model.engine._step

    def timed_step(name, chunk, *arguments):
        steps = {"choose": arguments[1], "draft": arguments[0]}[name]
        now[0] += 0.03 * chunk.shape[1] * steps + (1.0 if chunk[2, 0] == len(trained.prompt) else 0)
        return step(name, chunk, *arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(model.engine, "_step", timed_step)
    assert 0 < model.generate(trained.prompt, LENGTH).timings.drafted_tokens < 30


def test_the_engines_own_calls(model, trained):
    engine, story = model.engine, list(trained.story.encode())
    engine.prefill(sequence_rows(story[:20]))
    row = Row(story[20], 0, 20)
    assert engine.draft([row], 2)[:, 0].tolist() == story[21:23]
    assert [engine.draft_logits([Row(story[at], 0, at)]).argmax() for at in (20, 21)] == story[21:23]
    assert engine.draft([row], 7, vocabulary=40).max() < 40
    words, rounds = engine.speculate(row, 2, 30)
    assert words[:, 0].tolist() == story[21:51] and rounds == 10
    assert engine.decode([Row(story[50], 0, 50)]).item() == story[51]
    for call in (lambda: engine.draft([row, row], 1), lambda: engine.speculate(row, 8, 1)):
        with pytest.raises(kilnlm.UsageError, match="1 to 7"):
            call()
    with pytest.raises(kilnlm.UsageError, match="lacks what position 20 builds on"):
        engine.draft([row], 1)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([248045] * 3 + [500, 9000] * 10 + [70000], 32768),
        ([500] * 1000 + [110000, 500] * 50, 114688),
        ([110000] * 1000 + [500] * 250, 32768),
        ([248000], 248320),
        ([248045], 32768),
    ],
    ids=["English", "Chinese", "English again", "the end", "no text"],
)
def test_drafts_are_from_the_part_of_the_vocabulary_that_the_text_uses(history, expected):
    assert Head(SimpleNamespace(vocab=248320), {248045}).vocabulary(history) == expected


@pytest.mark.parametrize("odds", [0.0, 0.4, 0.73, 0.95])
@pytest.mark.parametrize("drafts", [1, 3, 7])
def test_the_odds_are_found_from_counts_of_rounds(odds, drafts):
    drafter, rng, found = HeadDrafter(Head(None, ())), np.random.default_rng(0), []
    for _ in range(200):
        tokens = np.minimum(rng.geometric(1 - odds, 40), drafts + 1).cumsum()
        drafter.learn(drafts, int(tokens.searchsorted(40)) + 1, 40)
        found.append(drafter._rate.value)
    assert np.mean(found) == pytest.approx(odds, abs=0.03)


@pytest.mark.large
def test_qwen4_with_its_table_and_its_head_is_disturbed_by_nothing(tmp_path, way, monkeypatch):
    gguf = write_tiny_qwen4(tmp_path / "qwen4.gguf", "f16")
    model = kilnlm.load(kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"]), threads=1)
    trust_the_head(monkeypatch)
    calls, options = calls_of(model, monkeypatch), {"ignore_eos": True, "logprobs": 2}
    plain, drafted = (model.generate(list(range(230)), 60, speculate=on, **options) for on in (False, True))
    assert way in calls and drafted.logprobs == plain.logprobs
    check_seeded_jobs(model, 0)
