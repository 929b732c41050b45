"""Times an encoder on texts of mixed lengths, in turn with its peers. All are given the same token ids."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.batcher import LONG_RUN
from kilnlm_runtime.engine.encoder import Encoder, Text, encoder_arguments
from kilnlm_runtime.generation.prompt_rows import Encoded
from kilnlm_runtime.model import Model
from kilnlm_toolchain.benchmark.ceilings import fastest, seconds
from kilnlm_toolchain.benchmark.llama_cpp_encoder import LlamaCppEncoder
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.step import Step, label

OURS = "kilnlm"
LENGTHS = 10, 200  # of the texts
Texts = Sequence[Sequence[int]]
Ways = Sequence[Callable[[Texts], object]]  # to set one program up, of which the fastest counts
_SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


class Rate(msgspec.Struct, frozen=True):
    texts_per_s: float
    tokens_per_s: float
    ratio: float  # ours over this one's: the median of the rounds' ratios


class Encoding(msgspec.Struct, frozen=True):
    model: str
    machine: str
    target: str
    threads: int
    texts: int
    tokens: int
    rounds: int
    rates: dict[str, Rate]
    profile: dict[str, float] | None  # each kernel's share of the time


def measure_encoder(
    bundle: Bundle,
    target: str,
    threads: int | None,
    count: int,
    rounds: int,
    gguf: Path | None = None,
    profiled: bool = False,
    peers: Mapping[str, Ways] | None = None,
) -> Encoding:
    """With `gguf`, llama.cpp runs too: with and without flash attention, and on one text a call or many."""
    with ExitStack() as opened:
        model = opened.enter_context(Model(bundle, target, threads, bundle.manifest.model.max_context))
        assert model.encoder
        device, texts = model.module.device, sample_texts(model, count)
        contenders: dict[str, Ways] = {OURS: [partial(_encode, model)], **(peers or {})}
        if gguf:
            builds = [
                opened.enter_context(closing(LlamaCppEncoder(gguf, abi.ENCODER_ROWS, device.threads, flash)))
                for flash in (False, True)
            ]
            contenders["llama.cpp"] = [
                partial(build.encode, width=model.width, together=together)
                for build in builds
                for together in (False, True)
            ]
        chosen = {name: _fastest_way(ways, texts) for name, ways in contenders.items()}
        times = [{name: _timed(way, texts) for name, way in chosen.items()} for _ in range(rounds)]
        tokens, rates = sum(map(len, texts)), {}
        for name in chosen:
            taken, ratio = (
                median(each[name] for each in times),
                median(each[name] / each[OURS] for each in times),
            )
            rates[name] = Rate(count / taken, tokens / taken, ratio)
        profile = _profile(model.encoder, spec_of(bundle, target).step, texts) if profiled else None
        setting = bundle.manifest.model.name, device.describe(), target, device.threads
        return Encoding(*setting, count, tokens, rounds, rates, profile)


def sample_texts(model: Model, count: int) -> Texts:
    rng, (opening, closing) = np.random.default_rng(0), model.tokenizer.frame
    lengths = rng.integers(LENGTHS[0], LENGTHS[1] + 1, count).clip(max=model.context) - len(opening + closing)
    return [[*opening, *rng.integers(0, len(model.tokenizer), each).tolist(), *closing] for each in lengths]


def describe(found: Encoding) -> str:
    lines = [
        f"{found.model}, target {found.target}, on {found.machine}, {found.threads} threads",
        f"Medians of {found.rounds} rounds of {found.texts} texts, of {LENGTHS[0]} to {LENGTHS[1]} tokens",
        "",
        f"{'':14}{'texts/s':>10}{'tokens/s':>10}{'ratio':>8}",
    ]
    for name, rate in found.rates.items():
        lines.append(f"{name:14}{rate.texts_per_s:10,.1f}{rate.tokens_per_s:10,.0f}{rate.ratio:7.2f}x")
    if found.profile:
        lines += ["", *(f"{kernel:36}{share:7.1%}" for kernel, share in found.profile.items())]
    return "\n".join(lines)


def _encode(model: Model, texts: Texts) -> None:
    """As `embed` and `rerank` do, once they have the ids."""
    jobs = [model.jobs.reading_job(list(text), Encoded(0)) for text in texts]
    for job in jobs:
        model.runner.add(job)
    for job in jobs:
        while not job.done:
            model.runner.step(LONG_RUN)
        job.result()


def _timed(way: Callable[[Texts], object], texts: Texts) -> float:
    time.sleep(_SETTLE_SECONDS)
    return seconds(lambda: way(texts))


def _fastest_way(ways: Ways, texts: Texts) -> Callable[[Texts], object]:
    """Each runs twice, which also warms it."""
    return min(ways, key=lambda way: min(_timed(way, texts) for _ in range(2)))


def _profile(encoder: Encoder, step: Step, texts: Texts) -> dict[str, float]:
    """Each op is timed in a call of its own, less a call of none."""
    module, lengths = encoder.module, np.cumsum([len(text) for text in texts])
    fitting = [Text(text) for text in texts[: max(int((lengths <= abi.ENCODER_ROWS).sum()), 1)]]
    arguments = list(map(module.upload, encoder_arguments(fitting)))
    scratch = module.call("new_scratch", abi.ENCODER_ROWS)

    def call(first: int, end: int) -> Callable[[], object]:
        return partial(module.call, "encode_ops", *arguments, first, end, scratch)

    passes = [[seconds(call(at, at + 1)) for at in range(len(step.ops))] for _ in range(7)]
    spent, totals = (np.min(passes, 0) - fastest(call(0, 0))).clip(1e-9), defaultdict[str, float](float)
    for op, share in zip(step.ops, spent / spent.sum(), strict=True):
        totals[label(op)] += float(share)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
