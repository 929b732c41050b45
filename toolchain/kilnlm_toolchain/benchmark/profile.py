"""Where a step's time goes, from the clock that the module reads between its ops, if it has one."""

from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np

from kilnlm_runtime.engine.engine import Engine, Row
from kilnlm_toolchain.benchmark.ceilings import seconds
from kilnlm_toolchain.ir.step import Step, label, matrices_read


class KernelTime(msgspec.Struct, frozen=True):
    kernel: str
    calls: int
    microseconds: float  # of all its calls in one step
    share: float
    weight_gb_per_s: float | None


def profile_step(engine: Engine, step: Step, rows: list[Row], repeats: int) -> list[KernelTime]:
    """Ticks become time by their share of the wall clock, so each has its part of the call's own cost."""
    if "profile" in engine.plan.entry_points:
        samples: list[np.ndarray] = []
        wall = np.median([seconds(lambda: samples.append(engine.profile(rows))) for _ in range(repeats)])
        ticks = np.median(samples, 0)
    else:
        ticks = _differences(engine, step, rows, repeats)
        wall = ticks.sum()
    groups: dict[str, list[int]] = {}
    for index, op in enumerate(step.ops):
        groups.setdefault(label(op), []).append(index)
    times = []
    for name, indices in groups.items():
        share = max(float(ticks[indices].sum() / ticks.sum()), 0)
        read = sum(matrix.size for index in indices for matrix in matrices_read(step.ops[index]))
        rate = float(read / (share * wall) / 1e9) if read and share else None
        times.append(KernelTime(name, len(indices), float(share * wall * 1e6), share, rate))
    return sorted(times, key=lambda time: -time.share)


def _differences(engine: Engine, step: Step, rows: list[Row], repeats: int) -> np.ndarray:
    """The seconds that each op adds to a call that ends with it. The head has the rest of a whole call."""
    calls: list[Callable] = [partial(engine.residual, rows, end) for end in range(len(step.ops))]
    calls.append(partial(engine.prefill, rows))
    none, *some, whole = (min(seconds(call) for _ in range(repeats)) for call in calls)
    return np.diff([0, *(each - none for each in some), whole])
