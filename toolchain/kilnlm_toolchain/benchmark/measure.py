"""One benchmark run. Every round times each contender and each limit in turn, and medians are reported."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.state import SequenceState
from kilnlm_runtime.devices import device_of, host
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.benchmark import ceilings
from kilnlm_toolchain.benchmark.cold_start import SHORT_PROMPT, cold_start
from kilnlm_toolchain.benchmark.cpu_limits import CpuLimits
from kilnlm_toolchain.benchmark.llama_cpp_peer import LlamaCpp
from kilnlm_toolchain.benchmark.profile import KernelTime, profile_step
from kilnlm_toolchain.benchmark.runners import KilnRunner, Runner
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.step import Attend, Step, matrices_read, stateful

_SETTLE_SECONDS = 0.05  # for the last contender's threads to stop spinning


class Workload(msgspec.Struct, frozen=True):
    prompt: int = 256  # tokens to prefill
    tokens: int = 128  # to decode, after the first
    depth: int = 0  # tokens in the cache before either
    rounds: int = 5

    @property
    def positions(self) -> int:
        return self.depth + max(self.prompt, SHORT_PROMPT + self.tokens)


class Rates(msgspec.Struct, frozen=True):
    decode: float
    prefill: float


class Peer(msgspec.Struct, frozen=True):
    build: str
    tokens_per_s: Rates
    ratio: Rates  # ours over theirs: the median of the rounds' ratios


class Measurement(msgspec.Struct, frozen=True):
    model: str
    machine: str
    target: str
    threads: int
    workload: Workload
    tokens_per_s: Rates
    decode_gb_per_s: float  # of weights and cache
    bandwidth_gb_per_s: float | None
    bandwidth_share: float | None
    prefill_gflop_per_s: float
    sgemm_gflop_per_s: float | None
    first_token_seconds: float  # of a short prompt, with the model loaded
    cold_first_token_seconds: float  # from starting Python
    peak_memory_bytes: int
    llama_cpp: Peer | None
    profile: dict[str, list[KernelTime]] | None
    peak_gflop_per_s: float | None = None  # of the instruction that most weights use
    peak_share: float | None = None


def check_workload(bundle: Bundle, workload: Workload) -> None:
    if "kv" not in bundle.manifest.graphs:
        raise UsageError(
            "The benchmark times the KV graphs, which this bundle lacks. Export with --graph kv."
        )
    if min(workload.prompt, workload.tokens, workload.rounds) < 1 or workload.depth < 0:
        raise UsageError("Give a --prompt, --tokens and --rounds of at least 1, and a --depth of at least 0.")
    if (needed := workload.positions) > (context := bundle.manifest.model.max_context):
        raise UsageError(
            f"The benchmark needs {needed} positions, and the bundle's context is {context}. "
            "Lower --prompt, --tokens or --depth."
        )


def measure(
    bundle: Bundle, target: str, threads: int | None, workload: Workload, peer: Path | None, profiled: bool
) -> Measurement:
    """`peer` is the GGUF file for llama.cpp, if it is to run too."""
    check_workload(bundle, workload)
    on_gpu, step = device_of(bundle.module(target)).is_gpu, spec_of(bundle, target).step
    threads = threads or host.default_threads()
    longest = min(workload.depth + workload.prompt, bundle.manifest.model.default_context - 1)
    cold_seconds, peak_bytes = cold_start(bundle.path, target, threads, longest, workload.tokens)

    engine = open_engine(bundle, target, threads, bundle.manifest.model.max_context)
    runners: dict[str, Runner] = {"ours": KilnRunner(engine)}
    # llama.cpp runs with and without flash attention, and each figure is its better one.
    peers = {
        f"flash {flash}": LlamaCpp(peer, workload.positions, threads, on_gpu, flash)
        for flash in (False, True)
        if peer
    }
    runners |= peers
    tokens = np.random.default_rng(0).integers(0, step.vocab, workload.positions).tolist()
    meters: dict[tuple[str, str], Callable[[], float] | None] = {}
    for name, runner in runners.items():
        if workload.depth:
            runner.prefill(tokens[: workload.depth], 0)
        meters[name, "prefill"] = partial(_prefill_rate, runner, tokens, workload.depth, workload.prompt)
    for name, runner in runners.items():
        meters[name, "decode"] = partial(_decode_rate, runner, tokens, workload)
    limits = None if on_gpu else CpuLimits(spec_of(bundle, target).target, threads, _commonest_type(step))
    meters["limit", "decode"] = limits.bandwidth if limits else ceilings.gpu_bandwidth_meter()
    meters["limit", "prefill"] = limits.peak if limits else None
    meters["torch", "prefill"] = ceilings.sgemm_meter(threads) if limits else None
    meters["ours", "first"] = partial(_prefill_rate, runners["ours"], tokens, workload.depth, SHORT_PROMPT)
    samples = _alternate(meters, workload.rounds)

    def ratio(kind: str, other: str) -> float:
        return median(np.divide(samples["ours", kind], samples[other, kind]).tolist())

    comparison = None
    if peers:
        best = {
            kind: max(peers, key=lambda name: median(samples[name, kind])) for kind in Rates.__struct_fields__
        }
        theirs = Rates(*(median(samples[name, kind]) for kind, name in best.items()))
        comparison = Peer(peers[best["decode"]].build(), theirs, Rates(*map(ratio, best, best.values())))
    profile = None
    if profiled:
        rows = sequence_rows(tokens[workload.depth :], start=workload.depth)
        middle = SHORT_PROMPT + workload.tokens // 2
        profile = {"prefill": profile_step(engine, step, rows[: workload.prompt], repeats=3)}
        engine.prefill(rows[:middle])
        engine.slots.mark(0)
        profile = {"decode": profile_step(engine, step, [rows[middle]], repeats=31)} | profile

    ours = Rates(median(samples["ours", "decode"]), median(samples["ours", "prefill"]))
    read = _decode_bytes(step, engine.plan.state, workload.depth + SHORT_PROMPT + workload.tokens // 2)
    bandwidth, peak, sgemm = (
        median(samples[key]) / 1e9 if samples[key] else None
        for key in [("limit", "decode"), ("limit", "prefill"), ("torch", "prefill")]
    )
    flops = _prefill_flops(step, workload.depth + workload.prompt // 2)
    return Measurement(
        model=bundle.manifest.source.name,
        machine=device_of(bundle.module(target)).describe(),
        target=target,
        threads=threads,
        workload=workload,
        tokens_per_s=ours,
        decode_gb_per_s=ours.decode * read / 1e9,
        bandwidth_gb_per_s=bandwidth,
        bandwidth_share=bandwidth and read * ratio("decode", "limit"),
        prefill_gflop_per_s=ours.prefill * flops / 1e9,
        sgemm_gflop_per_s=sgemm,
        first_token_seconds=SHORT_PROMPT / median(samples["ours", "first"]),
        cold_first_token_seconds=cold_seconds,
        peak_memory_bytes=peak_bytes,
        llama_cpp=comparison,
        profile=profile,
        peak_gflop_per_s=peak,
        peak_share=peak and flops * ratio("prefill", "limit"),
    )


def _commonest_type(step: Step) -> str:
    sizes: Counter[str] = Counter()
    for matrix in (matrix for op in step.ops for matrix in matrices_read(op)):
        sizes[matrix.type] += matrix.rows * matrix.columns
    return sizes.most_common(1)[0][0]


def _alternate(
    meters: dict[tuple[str, str], Callable[[], float] | None], rounds: int
) -> dict[tuple[str, str], list[float]]:
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in meters}
    for _ in range(1 + rounds):
        for key, meter in meters.items():
            if meter is not None:
                time.sleep(_SETTLE_SECONDS)
                samples[key].append(meter())
    return {key: values[1:] for key, values in samples.items()}  # the first round only warms up


def _prefill_rate(runner: Runner, tokens: list[int], start: int, count: int) -> float:
    return count / ceilings.seconds(lambda: runner.prefill(tokens[start : start + count], start))


def _decode_rate(runner: Runner, tokens: list[int], workload: Workload) -> float:
    start = workload.depth + SHORT_PROMPT
    first = runner.prefill(tokens[workload.depth : start], workload.depth)
    return workload.tokens / ceilings.seconds(lambda: runner.decode(first, start, workload.tokens))


def _decode_bytes(step: Step, state: SequenceState, position: int) -> int:
    """What one step must read: every projection's weights, and the cache so far."""
    weights = sum(matrix.size for op in step.ops for matrix in matrices_read(op))
    return weights + state.read_bytes(position)


def _prefill_flops(step: Step, position: int) -> int:
    """For one token. What follows the last op with a state runs for the last only, and is left out."""
    ops = step.ops[: step.ops.index(stateful(step.ops)[-1]) + 1]
    weights = sum(matrix.rows * matrix.columns for op in ops for matrix in matrices_read(op))
    asking = [(op.q.width, op.window or position) for op in ops if isinstance(op, Attend) and op.q]
    return 2 * (weights + sum(2 * width * min(position, reach) for width, reach in asking))
