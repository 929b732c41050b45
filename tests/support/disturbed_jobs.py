"""Runs the same jobs alone, and then with everything that may disturb them, in a way that a seed decides."""

import random

import pytest

from kilnlm_runtime.engine.scheduler import Scheduler
from kilnlm_runtime.engine.speculation.speculator import Speculator
from kilnlm_runtime.generation.options import Options

SETTINGS = {"ignore_eos": True, "logprobs": 3}


def assert_same(found, expected):
    for index, (ours, theirs) in enumerate(zip(found.logprobs, expected.logprobs, strict=True)):
        assert ours == theirs, f"token {index} after {len(found.prompt_tokens)}: {ours}, not {theirs}"


def guess(patch, rng, answers):
    """Drafts of any length, from each prompt's known answer, with some mistakes."""

    def draft(job, most):
        known = answers.get(tuple(job.prompt), [])[len(job.tokens) : -1]
        return [abs(token - (rng.random() < 0.1)) for token in known[: min(rng.choice([0, 2, 6, 20]), most)]]

    patch.setattr(
        Speculator, "drafts", lambda _, ready: [draft(each.job, 64 // len(ready) - 1) for each in ready]
    )


def check_seeded_jobs(model, seed):
    """Later prompts go on from earlier prompts and answers, which are then in the prefix cache."""
    rng, texts, alone = random.Random(seed), [[]], {}
    while len(alone) < 12:
        earlier = rng.choice(texts)[:180]
        prompt = earlier[: rng.choice([None, None, rng.randrange(150)])]
        prompt += rng.choices(range(256), k=rng.choice([1, 3, 20, 90, 290]))
        options = SETTINGS | {
            "max_tokens": rng.choice([1, 9, 30]),
            "temperature": len(alone) % 2,
            "seed": seed,
        }
        result = model.generate(prompt, speculate=False, **options)
        alone[tuple(prompt)] = options, result
        texts.append(prompt + result.tokens)

    def start(prompt, options):
        model.batcher.add(job := model.jobs.for_prompt(list(prompt), Options(**options, reuse_prefix=True)))
        return job

    model.batcher.reserve(24)
    scheduler, allowed, jobs, others = model.batcher._scheduler, Scheduler.rows_allowed, [], []
    with pytest.MonkeyPatch.context() as patch:
        guess(patch, rng, {prompt: result.tokens for prompt, (_, result) in alone.items()})
        patch.setattr(
            Scheduler, "rows_allowed", lambda *a: min(allowed(*a), rng.choice([1, 7, 70, 512, 512]))
        )
        coming = [*alone, *rng.choices(list(alone), k=12)]
        while coming or not all(job.done for job in jobs + others):
            if coming and (rng.random() < 0.1 or not scheduler.running):
                for prompt in [coming.pop(0) for _ in range(min(rng.choice([1, 1, 1, 10]), len(coming)))]:
                    jobs.append(start(prompt, alone[prompt][0]))
                    if rng.random() < 0.5:
                        others.append(start([*prompt, 1], {"max_tokens": 12, "ignore_eos": True}))
            scheduler.retire()
            if scheduler.running and rng.random() < 0.05:
                scheduler.set_aside(rng.choice(scheduler.running))
            model.batcher.step(rng.choice([0, 0.01, 1]))
    assert [len(job.result().tokens) for job in others] == [12] * len(others)
    for job in jobs:
        assert_same(job.result(), alone[tuple(job.prompt)][1])
    assert any(job.timings.cached_tokens for job in jobs) and any(job.timings.accepted_tokens for job in jobs)


def check_drafts_without_a_seed(model, seed):
    rng = random.Random(seed)
    prompt = rng.choices(range(256), k=250)
    plain = model.generate(prompt, 80, speculate=False, **SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        guess(patch, rng, {tuple(prompt): plain.tokens})
        patch.setattr(Speculator, "rounds", lambda *_: None)  # a head's own would take their place
        drafted = model.generate(prompt, 80, **SETTINGS)
    assert_same(drafted, plain)
    assert 0 < drafted.timings.accepted_tokens < drafted.timings.drafted_tokens
