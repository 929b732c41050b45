"""Check each candidate, time it beside the bundle's own module, and keep those that clearly gain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import describe_file
from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.errors import BundleError, KilnError, NumericalError
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.benchmark.ceilings import seconds
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.schedule import Overrides, Rows, Schedule, Shape, shape_of
from kilnlm_toolchain.ir.step import Step, linears
from kilnlm_toolchain.tuning.candidates import Candidate, read_index, rule_for, with_rules

SHAPE_GAIN = 1.05
STEP_GAIN = 1.03
# Another order of summation can flip an 8-bit rounding, but moves the result no further than this.
MAX_KL = 0.01
_BATCH, _PROMPT, _DECODE_STEPS = 4, 32, 4


@dataclass(frozen=True)
class Trial:
    shape: Shape
    settings: Overrides
    shape_speed: float = 0.0  # over the bundle's own
    step_speed: float = 0.0
    problem: str | None = None

    @property
    def gains(self) -> bool:
        return self.problem is None and self.shape_speed >= SHAPE_GAIN and self.step_speed >= STEP_GAIN

    def __str__(self) -> str:
        name = f"{self.shape} " + " ".join(f"{key}={value}" for key, value in self.settings.items())
        if self.problem:
            return f"{name}: rejected. {self.problem}"
        verdict = "gains" if self.gains else "no clear gain"
        return f"{name}: shape {self.shape_speed:.2f}x, step {self.step_speed:.2f}x, {verdict}"


def search(
    bundle: Bundle, folder: Path, threads: int | None, rounds: int, tell: Callable[[str], None]
) -> tuple[Schedule, list[Trial]]:
    """The bundle's schedule with each shape's best candidate, and the trials that were kept."""
    index = read_index(folder, bundle)
    spec = spec_of(bundle, index.target)
    baseline = _Subject(open_engine(bundle, index.target, threads))
    load = partial(_load, bundle, index.target, threads, folder)
    trials = []
    for candidate in index.candidates:
        for trial in _try(candidate, load, baseline, spec.step, rounds):
            tell(str(trial))
            trials.append(trial)
    kept = best_of(trials)
    return with_rules(spec, [rule_for(trial.shape, trial.settings) for trial in kept]), kept


def best_of(trials: Sequence[Trial]) -> list[Trial]:
    ranked = sorted((trial for trial in trials if trial.gains), key=lambda trial: trial.shape_speed)
    return list({trial.shape: trial for trial in ranked}.values())


class _Subject:
    """An engine with a prompt in each slot, so that any of the workloads can be repeated."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        engine.reserve(_BATCH + 1)
        tokens = np.random.default_rng(0).integers(0, engine.vocab, min(engine.plan.chunk, engine.context))
        self._all = sequence_rows(tokens.tolist())
        self._start = max(1, min(_PROMPT, engine.context - _DECODE_STEPS))
        for slot in range(_BATCH):
            engine.prefill([row._replace(slot=slot) for row in self._all[: self._start]])
            engine.slots.mark(slot)

    def rows(self, m: Rows) -> list[Row]:
        if m == "9+":
            return [row._replace(slot=_BATCH) for row in self._all]
        return [Row(self._all[slot].token, slot, self._start) for slot in range(1 if m == "1" else _BATCH)]

    def logits(self, m: Rows) -> np.ndarray:
        return self.engine.logits(self.rows(m), last=min(len(self.rows(m)), 16))

    def time(self, m: Rows, ops: list[int]) -> tuple[float, float]:
        """Ticks in the given ops, and seconds for the whole step."""
        rows = self.rows(m)
        ticks = float(self.engine.profile(rows)[ops].sum())
        if m == "9+":
            return ticks, seconds(lambda: self.engine.prefill(rows))
        return ticks, seconds(lambda: self.engine.decode(rows, _DECODE_STEPS))


def _load(bundle: Bundle, target: str, threads: int | None, folder: Path, candidate: Candidate) -> _Subject:
    if candidate.vmfb is None or candidate.plan is None:
        raise KilnError(candidate.problem)
    vmfb = folder / candidate.vmfb
    if not vmfb.is_file() or describe_file(vmfb) != candidate.file:
        raise BundleError(f"{vmfb} is missing or damaged.")
    return _Subject(open_engine(bundle, target, threads, variant=(vmfb, candidate.plan)))


def _try(
    candidate: Candidate, load: Callable[[Candidate], _Subject], baseline: _Subject, step: Step, rounds: int
) -> Iterator[Trial]:
    subject = None
    for shape in candidate.shapes:
        try:
            subject = subject or load(candidate)
            found = compare_logits(baseline.logits(shape.m), subject.logits(shape.m))
            if not found.kl <= MAX_KL:
                raise NumericalError(f"Its results differ from the bundle's: {found}.")
            ops = [i for i, op in enumerate(step.ops) if linears(op) and shape_of(op, shape.m) == shape]
            trial = Trial(shape, candidate.settings, *_speeds(baseline, subject, shape.m, ops, rounds))
            if trial.gains:  # among many candidates some win by chance, so a second, longer run decides
                trial = Trial(
                    shape, candidate.settings, *_speeds(baseline, subject, shape.m, ops, 3 * rounds)
                )
        except KilnError as error:
            trial = Trial(shape, candidate.settings, problem=str(error))
        yield trial


def _speeds(
    baseline: _Subject, subject: _Subject, m: Rows, ops: list[int], rounds: int
) -> tuple[float, float]:
    ratios = []
    for index in range(rounds):
        order = (baseline, subject) if index % 2 else (subject, baseline)
        times = {each: each.time(m, ops) for each in order}
        ratios.append(np.divide(times[baseline], np.maximum(times[subject], 1e-9)))
    shape_speed, step_speed = np.median(ratios, 0).tolist()
    return shape_speed, step_speed
