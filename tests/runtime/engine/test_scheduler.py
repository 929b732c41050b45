"""Who runs, what is reused, and what happens when memory is short."""

import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.engine import batcher, pool
from kilnlm_runtime.generation.options import Options

TEXTS = np.random.default_rng(0).integers(0, 256, (41, 600)).tolist()
REUSING = {"ignore_eos": True, "reuse_prefix": True}
END_OF_TURN = 257  # a control token


@pytest.fixture(params=["windowed_bundle", "recurrent_bundle"])
def model(request):
    return kilnlm.load(request.getfixturevalue(request.param), threads=1)


@pytest.fixture
def windowed(windowed_bundle):
    return kilnlm.load(windowed_bundle, threads=1)


def limit_memory(model, monkeypatch, size):
    """As on a device with so many bytes free, of which the pool takes a page's worth at a time."""
    layout, slots = model.engine.plan.state, model.engine.slots
    monkeypatch.setattr(pool, "_PIECE", min(map(layout.page_units, layout.caches)))
    monkeypatch.setattr(pool, "_MARGIN_BYTES", 0)
    monkeypatch.setattr(model.engine.module.device, "free_memory", lambda: size - slots.pool.backed_bytes)


def start(model, prompt, count, request=None, scope=None, **options):
    job = model.jobs.for_prompt(prompt, Options(max_tokens=count, **REUSING | options))
    job.scope = scope
    model.batcher.add(job, request)
    return job


def finish(model, *jobs):
    for _ in range(5000):
        if all(job.done for job in jobs):
            return [job.result() for job in jobs]
        model.batcher.step()
    pytest.fail("the jobs make no progress")


def fresh(model, prompt, count):
    return model.generate(prompt, count, ignore_eos=True).tokens


def test_forty_conversations_that_take_turns_reuse_every_prefix(model):
    texts = [text[:40] for text in TEXTS[:40]]
    for turn in range(3):
        for index, text in enumerate(texts):
            result = model.generate(text, 4, **REUSING, speculate=False)
            assert not turn or result.timings.cached_tokens >= len(text) - 24
            assert index % 13 or result.tokens == fresh(model, text, 4)
            text += result.tokens + TEXTS[40][:20]


def test_conversations_share_a_long_system_prompt_and_keep_their_own_turns(model):
    texts = [TEXTS[0][:330] + own[:30] for own in TEXTS[1:4]]
    first = [model.generate(text, 1, **REUSING).timings.cached_tokens for text in texts]
    assert first[2] == 330  # the second has shown where they part
    assert [model.generate([*text, 1], 1, **REUSING).timings.cached_tokens for text in texts] == [360] * 3


def test_going_on_from_a_cached_text_copies_no_page(windowed, monkeypatch):
    windowed.generate(TEXTS[0][:300], 1, **REUSING)
    monkeypatch.setattr(pool.Pool, "copy", lambda *_: pytest.fail("a page was copied"))
    assert windowed.generate(TEXTS[0][:400], 3, **REUSING).timings.cached_tokens == 300


def test_scopes_share_nothing_and_one_shares_only_whole_messages_and_pages(windowed):
    def cached(prompt, scope):
        return finish(windowed, start(windowed, prompt, 1, scope=scope))[0].timings.cached_tokens

    secret = [*TEXTS[0][:280], END_OF_TURN, 1, 2, 3, 4, END_OF_TURN, 9]
    assert cached(secret, b"one") == cached(secret, b"other") == cached(secret, None) == 0
    assert [cached([*secret[:length], 0, 0], b"one") for length in (200, 270, 281, 283, 285, 286)] == [
        *(0, 256),
        *(281, 281, 281, 286),
    ]
    together = [start(windowed, TEXTS[1], 1, scope=scope) for scope in (b"one", b"other", b"one")]
    windowed.batcher.reserve(3)
    assert [each.timings.cached_tokens for each in finish(windowed, *together)] == [0, 0, 512]


def test_a_scope_reuses_a_whole_answer(model):
    prompt = [*TEXTS[0][:30], END_OF_TURN, 5, 6]
    (first,) = finish(model, start(model, prompt, 9, scope=b"one", speculate=False))
    (second,) = finish(model, start(model, [*prompt, *first.tokens, END_OF_TURN, 7], 1, scope=b"one"))
    assert second.timings.cached_tokens == len(prompt) + 8


def test_a_request_for_many_answers_shares_the_slots(windowed):
    windowed.batcher.reserve(8)
    many = [start(windowed, TEXTS[0][: 20 + n], 200, request="many") for n in range(8)]
    while not all(job.tokens for job in many):
        windowed.batcher.step(0)
    short = start(windowed, [1, 2, 3], 1)
    for _ in range(2):
        windowed.batcher.step(0)
    assert short.done and not any(job.done for job in many)
    assert finish(windowed, *many)[7].tokens == fresh(windowed, TEXTS[0][:27], 200)


@pytest.mark.parametrize("reuse_prefix", [False, True])
def test_short_of_memory_newcomers_wait_and_nobody_fails(model, monkeypatch, reuse_prefix):
    limit_memory(model, monkeypatch, 3 * model.engine.plan.state.bytes(400, 400))
    model.batcher.reserve(128)
    stream = start(model, TEXTS[0][:200], 200, reuse_prefix=reuse_prefix)
    model.batcher.step(0)
    others = [
        start(model, TEXTS[1 + n % 40][: 245 + n % 7], 16, reuse_prefix=reuse_prefix) for n in range(20)
    ]
    while not stream.done:
        model.batcher.step(0)
        assert stream.done or model.batcher._scheduler.running[0].job is stream
    for job, result in zip([stream, *others], finish(model, stream, *others), strict=True):
        assert result.tokens == fresh(model, job.prompt, len(result.tokens))


def test_only_what_cannot_fit_alone_fails(windowed, monkeypatch):
    limit_memory(windowed, monkeypatch, windowed.engine.plan.state.bytes(3600, 600))
    windowed.generate_batch(TEXTS[:2], 2, **REUSING)
    jobs = [start(windowed, [7] * length, 2) for length in (8000, 3500)]
    with pytest.raises(kilnlm.DeviceError, match="no memory for the cache to grow"):
        finish(windowed, *jobs)
    assert jobs[1].result().tokens == fresh(windowed, [7] * 3500, 2)


def test_prefixes_leave_half_of_the_memory_and_the_oldest_go_first(windowed, monkeypatch):
    one = windowed.engine.plan.state.bytes(100)
    limit_memory(windowed, monkeypatch, 20 * one)
    for text in TEXTS[:30]:
        windowed.generate(text[:100], 1, **REUSING)
    assert windowed.engine.slots.pool.backed_bytes <= 11 * one
    found = [windowed.generate(TEXTS[n][:101], 1, **REUSING).timings.cached_tokens for n in (29, 24, 0)]
    assert found == [100, 100, 0]


def test_an_idle_model_gives_memory_back(windowed_bundle, monkeypatch):
    monkeypatch.setattr(batcher, "IDLE_SECONDS", 0.05)
    model, process = kilnlm.load(windowed_bundle, threads=1), psutil.Process()
    model.batcher.reserve(128)
    jobs = [start(model, TEXTS[n % 40][:250], 5000, reuse_prefix=False) for n in range(128)]
    while not all(job.tokens for job in jobs):
        model.batcher.step(0)
    held, before = model.engine.slots.pool.used_bytes, process.memory_info().rss
    for job in jobs:
        job.cancelled = True
    deadline = time.monotonic() + 10
    while model.engine.slots.pool.backed_bytes and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held > 30 << 20 and not model.engine.slots.pool.backed_bytes
    assert process.memory_info().rss < before - held / 2


def test_a_limit_on_addresses_fails_no_request(windowed_bundle):
    script = """
import resource, sys, psutil, kilnlm
model = kilnlm.load(sys.argv[1], threads=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (130 << 20),) * 2)
scheduler, shortages = model.batcher._scheduler, []
scheduler.make_room = lambda real=scheduler.make_room: shortages.append(1) or real()
results = model.generate_batch([[n] * 200 for n in range(200)], 150, ignore_eos=True)
assert {len(result.tokens) for result in results} == {150} and shortages
"""
    subprocess.run([sys.executable, "-c", script, windowed_bundle], check=True)


TURNS = st.tuples(
    st.integers(0, 9), st.integers(1, 330), st.integers(0, 80), st.integers(1, 12), st.booleans()
)


@settings(max_examples=15)
@given(
    rounds=st.lists(st.lists(TURNS, min_size=1, max_size=4), min_size=2, max_size=4), room=st.integers(4, 12)
)
@pytest.mark.parametrize("bundle", ["windowed_bundle", "recurrent_bundle"])
def test_any_order_of_reuse_gives_fresh_answers_and_leaks_no_page(request, bundle, rounds, room):
    model, texts = kilnlm.load(request.getfixturevalue(bundle), threads=1), [TEXTS[0]]
    with pytest.MonkeyPatch.context() as patch:
        limit_memory(model, patch, room * model.engine.plan.state.bytes(450, 450))
        model.batcher.reserve(3)
        for turns in rounds:
            jobs = [
                start(
                    model,
                    texts[base % len(texts)][:kept] + TEXTS[base + 1][:new],
                    count,
                    scope=b"a" if own else None,
                )
                for base, kept, new, count, own in turns
            ]
            for job, result in zip(jobs, finish(model, *jobs), strict=True):
                assert result.tokens == fresh(model, job.prompt, len(result.tokens))
                texts.append(job.prompt + job.tokens)
        scheduler = model.batcher._scheduler
        scheduler.retire()
        while scheduler.prefixes.evict():
            pass
    assert model.engine.slots.pool.used_bytes == 0 and len(model.engine.slots.pool._gaps) == 1
    assert not scheduler.prefixes._roots


def test_a_closed_model_has_freed_its_memory_and_says_so(windowed_bundle):
    before = psutil.Process().memory_info().vms
    with kilnlm.load(windowed_bundle, threads=1) as model:
        stream = model.stream([1, 2], 5000, ignore_eos=True)
        next(stream)
        opened = psutil.Process().memory_info().vms
    assert psutil.Process().memory_info().vms < (before + opened) / 2
    for use in (lambda: model.generate([1]), lambda: list(stream), lambda: model.logits([1])):
        with pytest.raises(kilnlm.UsageError, match="has been closed"):
            use()
    model.close()
