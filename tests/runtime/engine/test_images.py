"""Images among other work: what is encoded again, what is shared, and what must not be cut."""

import random
import shutil
import time

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine import image_feed
from kilnlm_runtime.engine.op_runner import OpRunner
from kilnlm_runtime.engine.scheduler import Scheduler
from kilnlm_runtime.generation.options import ChatOptions, Options
from kilnlm_runtime.images.attachments import image_part
from tests.support import towers
from tests.support.checkpoints import _drafting_layer, edit_json, edit_weights
from tests.support.disturbed_jobs import assert_same
from tests.support.made_up_costs import WAYS, calls_of, set_costs, trust_the_head
from tests.support.towers import encoded, picture

pytestmark = pytest.mark.large
IMAGES = [image_part(encoded(picture(60, 40, seed)), "image/png") for seed in range(3)]
SETTINGS = {"ignore_eos": True, "logprobs": 2, "reuse_prefix": True}


@pytest.fixture(scope="module")
def with_a_head(tmp_path_factory):
    """It is recurrent, and RoPE follows its images' grids."""
    from transformers import AutoConfig

    folder = towers.save_seeing(tmp_path_factory.mktemp("seeing"), "qwen35")
    config = AutoConfig.from_pretrained(folder).text_config
    edit_weights(folder, lambda weights: _drafting_layer(weights, config))
    edit_json(folder / "config.json", {"text_config": config.to_dict() | {"mtp_num_hidden_layers": 1}})
    return kilnlm.export(folder, folder / "bundle", graphs=["kv"])


@pytest.fixture
def gemma(tiny_seeing):
    """It has a window, and the 16 rows of an image see each other."""
    return kilnlm.load(tiny_seeing("gemma3") / "bundle", threads=1)


@pytest.fixture(params=["qwen", "gemma"])
def model(request):
    if request.param == "gemma":
        return request.getfixturevalue("gemma")
    return kilnlm.load(request.getfixturevalue("with_a_head"), threads=1)


@pytest.fixture
def encodings(monkeypatch):
    begun, begin = [], OpRunner.begin
    monkeypatch.setattr(OpRunner, "begin", lambda *arguments: begun.append(1) or begin(*arguments))
    return begun


def start(model, *parts, scope=None, **options):
    """A number stands for an image."""
    content = [IMAGES[part] if isinstance(part, int) else {"type": "text", "text": part} for part in parts]
    options = Options(**{"max_tokens": 6} | SETTINGS | options)
    (job,) = model.jobs.for_turn([{"role": "user", "content": content}], options, ChatOptions())
    job.scope = scope
    model.batcher.add(job)
    return job


def ask(model, *parts, **options):
    job = start(model, *parts, **options)
    while not job.done:
        model.batcher.step()
    return job.result()


def test_a_second_question_costs_neither_an_encoding_nor_the_images_rows(model, encodings):
    end = start(model, 0, "WHAT IS IT, AND WHERE?", max_tokens=0).images[0].end
    ask(model, 0, "WHAT IS IT, AND WHERE?")
    second, moved = ask(model, 0, "HOW MANY ARE THERE?"), ask(model, "FIRST THIS. ", 0)
    assert len(encodings) == 1 and second.timings.cached_tokens >= end
    assert_same(second, ask(model, 0, "HOW MANY ARE THERE?", reuse_prefix=False))
    assert_same(moved, ask(model, "FIRST THIS. ", 0, reuse_prefix=False))
    assert len(encodings) == 3


def test_another_image_or_scope_shares_nothing(model, encodings):
    first, other = ask(model, 0, "WHAT?"), ask(model, 1, "WHAT?")
    assert first.prompt_tokens == other.prompt_tokens and first.logprobs != other.logprobs
    assert other.timings.cached_tokens <= start(model, 1, max_tokens=0).images[0].start
    assert ask(model, 0, "WHAT?", scope=b"other").timings.cached_tokens == 0 and len(encodings) == 3


@pytest.mark.parametrize("seed", range(4))
def test_nothing_disturbs_a_job_with_images(model, seed, monkeypatch):
    """Calls are cut at random, images straddle pages, and jobs are set aside, with and without kept rows."""
    rng, scope = random.Random(seed), b"own" if seed % 2 else None
    texts = ["", "A", "B" * 30, *("C" * length for length in range(225, 250, 8))]
    prompts = [[rng.choice(texts), *rng.choices([0, 1, 2, "D" * 20], k=3), "?"] for _ in range(10)]
    alone = [ask(model, *prompt, max_tokens=12, reuse_prefix=False, speculate=False) for prompt in prompts]
    set_costs(monkeypatch)
    trust_the_head(monkeypatch)
    monkeypatch.setattr(image_feed, "_KEPT_BYTES", seed // 2 << 20)
    allowed = Scheduler.rows_allowed
    monkeypatch.setattr(
        Scheduler, "rows_allowed", lambda *a: allowed(*a[:2], min(a[2], rng.choice([1, 7, 20, 70, 512])))
    )
    model.batcher.reserve(5)
    scheduler, coming, jobs = model.batcher._scheduler, prompts * 2, []
    while coming or not all(job.done for job in jobs):
        if coming and rng.random() < 0.3:
            jobs.append(start(model, *coming.pop(0), scope=scope, max_tokens=12))
        scheduler.retire()
        if scheduler.running and rng.random() < 0.05:
            scheduler.set_aside(rng.choice(scheduler.running))
        model.batcher.step(rng.choice([0, 0.01, 1]))
    for job, expected in zip(jobs, alone * 2, strict=True):
        assert_same(job.result(), expected)
    scheduler.retire()
    assert any(job.timings.cached_tokens > 50 for job in jobs) and not model.engine.details.images


@pytest.mark.parametrize("way", WAYS)
def test_decoding_and_drafts_keep_an_images_offsets(with_a_head, way, monkeypatch):
    model = kilnlm.load(with_a_head, threads=1)
    set_costs(monkeypatch, way=way)
    trust_the_head(monkeypatch)
    calls, job = calls_of(model, monkeypatch), start(model, 0, 1, "?", max_tokens=30)
    while not job.done:
        model.batcher.step()
    assert way in calls and job.images[-1].shift_after < 0
    logits = model.logits(job.prompt + job.tokens[:-1], job.images)[-30:]
    expected = logits.max(1) - np.logaddexp.reduce(logits, 1)
    assert [each.logprob for each in job.logprobs] == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(model.logits(job.tokens), kilnlm.load(with_a_head, threads=1).logits(job.tokens))


def test_a_stream_goes_on_between_a_towers_ops(gemma, monkeypatch):
    """On a made-up clock, where a step takes 10 ms, and each of the tower's ops 100."""
    now, advance, step = [0.0], OpRunner.advance, gemma.engine._step

    def slow_op(runner, seconds):
        now[0] += 0.1
        return advance(runner, 0)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(OpRunner, "advance", slow_op)
    monkeypatch.setattr(
        gemma.engine, "_step", lambda *call: now.append(now.pop() + 0.01 * call[3]) or step(*call)
    )
    gemma.batcher.reserve(2)
    stream = start(gemma, "TALK", max_tokens=None, speculate=False)
    for _ in range(3):
        gemma.batcher.step()
    seeing, steps = start(gemma, 0), 0
    while not seeing.tokens:
        before = len(stream.tokens)
        gemma.batcher.step()
        steps += 1
        assert len(stream.tokens) > before
    assert steps >= gemma.bundle.module(next(iter(gemma.bundle.manifest.targets))).tower.plan.encoder.ops


def test_an_image_that_fills_a_call_gets_one_of_its_own(gemma, monkeypatch):
    expected = ask(gemma, 0, reuse_prefix=False)
    monkeypatch.setattr(type(gemma.engine), "chunk", 16)
    gemma.batcher.reserve(2)
    stream = start(gemma, "TALK", max_tokens=None)
    while not stream.tokens:
        gemma.batcher.step()
    assert_same(ask(gemma, 0), expected)
    assert not stream.done
    monkeypatch.setattr(type(gemma.engine), "chunk", 15)
    with pytest.raises(kilnlm.UsageError, match="9 to 15 tokens, not 16"):
        ask(gemma, 0)


def test_the_tower_takes_memory_only_once_it_is_used(gemma):
    ask(gemma, "TEXT")
    assert gemma.batcher.tower.backed_bytes == 0
    gemma.module.allowance = lambda: 1000
    with pytest.raises(kilnlm.DeviceError, match="tower for images needs"):
        ask(gemma, 0)
    gemma.module.allowance = lambda: 1 << 40
    ask(gemma, 0)
    (module,) = gemma.bundle.manifest.targets.values()
    held = gemma.runner.backed_bytes - gemma.engine.slots.pool.backed_bytes
    assert held > gemma.bundle.archive_bytes(module.tower)
    gemma.batcher.vacate()
    assert gemma.runner.backed_bytes == gemma.batcher.tower.backed_bytes < held
    span = start(gemma, 1).images[0]
    gemma.close()
    assert gemma.runner.backed_bytes == 0
    with pytest.raises(kilnlm.UsageError, match="has been closed"):
        gemma.batcher.tower.encode(span)


def test_a_damaged_tower_fails_only_the_jobs_with_images(gemma, tmp_path):
    copy = Bundle(shutil.copytree(gemma.bundle.path, tmp_path / "bundle"))
    with (copy.path / "model-tower.irpa").open("r+b") as file:
        file.seek(-5000, 2)
        file.write(b"damage")
    model = kilnlm.load(copy.path, threads=1)
    with pytest.raises(kilnlm.BundleError, match=r"model-tower\.irpa does not match"):
        ask(model, 0)
    assert_same(ask(model, "TEXT"), ask(gemma, "TEXT"))


def test_resting_spoils_no_encoding(gemma, monkeypatch, encodings):
    monkeypatch.setattr("kilnlm_runtime.engine.batcher.IDLE_SECONDS", 0.001)
    advance = OpRunner.advance
    monkeypatch.setattr(OpRunner, "advance", lambda runner, _: time.sleep(0.005) or advance(runner, 0))
    job = start(gemma, 0)
    while not job.done:
        gemma.batcher.step()
        time.sleep(0.003)
    rows = gemma.batcher.tower.encode(job.images[0])
    assert len(encodings) == 2 and np.array_equal(rows, *gemma.batcher._images._kept.values())
