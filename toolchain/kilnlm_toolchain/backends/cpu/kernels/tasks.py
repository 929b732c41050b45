"""How the workers of one dispatch share a step, with no trip through IREE's scheduler between ops.

A step is a series of phases, and a phase a number of independent tasks, numbered on through the call.
Each worker has a contiguous share of every phase, so it streams contiguous weights. It empties its
share, then the others', then waits for the phase to be complete. So it only ever waits for tasks that
are running: a worker that starts late, or never, cannot stall the rest.

A worker that loses its core in the middle of a task does stall them. A module has no system call to yield
with, so one that is stalled often leaves the call, and its core is free for the other. The last to complete a
task waits for nobody, so somebody always stays. Stalls add up from call to call, and fade as work gets done:
leaving after a stray one would halve the speed of the rest of that call.

    counters: [tasks complete][next task of worker 0's share][of worker 1's]...   zero at the start

A kernel may touch the state only inside a task. Outside one, the others may be many phases ahead.
"""

from collections.abc import Callable, Iterator

from kilnlm_runtime.bundle.abi import MAX_THREADS
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.language import (
    Variable,
    atomic_load,
    atomic_update,
    compare_and_swap,
    kernel,
    loop,
    prefetch_range,
    when,
    while_,
)
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import I64, Value, as_value, ceil_div, maximum, minimum, select
from kilnlm_toolchain.backends.cpu.weights import locate_panel
from kilnlm_toolchain.module.entry_points import Output

_COUNTER_STRIDE = 128  # CPUs fetch lines in pairs
_RUN = 8  # small tasks
_IDLE_STEP_BYTES = 256
_IDLE_BYTES = 64 << 10  # of each strip: well within a second-level cache
_STALLED_SHARE = 8  # stalls fade by this part of the time at work
_PATIENCE, _PATIENCE_AGAIN = 16, 1  # milliseconds of stalls until a worker leaves, and until it does again
COUNTER_BYTES = (1 + MAX_THREADS) * _COUNTER_STRIDE


def join_call(frame: Frame, counters: Value, worker: Value, workers: Value) -> None:
    frame.counters, frame.worker, frame.workers = counters, worker, workers
    frame.phase_end, frame.unreported, frame.gone = 0, 0, 0


def tasks(frame: Frame, count: Value | int) -> Iterator[Value]:
    """A phase: `for task in tasks(...)` runs this worker's part, and ends when every task is complete."""
    frame.phase_start = frame.phase_end
    frame.phase_end += as_value(count)
    frame.shares_emptied = frame.gone * frame.workers
    frame.phase_began = machine().isa.clock()
    task = Variable(0)

    def claimed() -> Value:
        task.value = _next_task(frame.place)
        return task.value >= 0

    with while_(claimed):
        yield task.value


def in_runs(frame: Frame, start: Value | int, stop: Value) -> Iterator[Value]:
    """A phase of small tasks. Many go in runs, as claiming each would show."""
    count = stop - start
    run = minimum(count // (_RUN * frame.workers) + 1, _RUN)
    for task in tasks(frame, ceil_div(count, run)):
        yield from loop(start + task * run, start + minimum(task * run + run, count))


def each_row(frame: Frame, first: Value | int = 0) -> Iterator[Value]:
    return in_runs(frame, first, frame.rows)


@kernel
def prefetch_when_idle(place: Value, weights: Value, panels: Value, in_matrix: Value, stride: Value) -> None:
    """Spend the coming waits on this worker's share of a later projection, if that is in its first matrix."""
    frame = Frame(place)
    start = panels * frame.worker // frame.workers
    strips = locate_panel(weights, start, in_matrix, stride)
    frame.idle_at, frame.idle_gap = strips.first, strips.gap
    size = minimum(panels // frame.workers, in_matrix - start) * stride
    frame.idle_end = frame.idle_at + minimum(size, _IDLE_BYTES)


@kernel
def _next_task(place: Value) -> Value:
    """Claim a task, and return its index within the phase. If none is left, wait and return -1."""
    frame = Frame(place)
    start, end, workers = frame.phase_start, frame.phase_end, frame.workers
    task = Variable(-1)

    def pending() -> Value:
        return atomic_load(frame.counters) < end

    with while_(lambda: (task.value < 0) & (frame.shares_emptied < workers)):
        owner = (frame.worker + frame.shares_emptied) % workers
        share_start, share_end = (start + (end - start) * (owner + i) // workers for i in range(2))
        counter = frame.counters + (1 + owner) * _COUNTER_STRIDE
        seen = atomic_load(counter)
        candidate = maximum(seen, share_start)
        with when(candidate < share_end), when(compare_and_swap(counter, seen, candidate + 1)):
            task.value = candidate - start
            frame.unreported += 1
        with when(candidate >= share_end):
            frame.shares_emptied += 1
            with when(frame.unreported > 0):
                atomic_update("add", frame.counters, frame.unreported)
                frame.unreported = 0
            with when(~pending()):
                frame.shares_emptied = workers
    with when((task.value < 0) & frame.gone.equals(0)):
        _wait(frame, pending)
    return task.value


def _wait(frame: Frame, pending: Callable[[], Value]) -> None:
    isa = machine().isa
    millisecond, now = isa.ticks_per_millisecond(), Variable(isa.clock())
    # The last tasks take no longer than the phase has so far, unless there were too few to go round.
    due = now.value + (now.value - frame.phase_began) + millisecond // 4
    judged = (frame.phase_end - frame.phase_start >= frame.workers) & ~frame.output.equals(Output.TICKS)
    stalls, limit = frame.private + machine().stalls, _PATIENCE * millisecond
    faded = stalls.load(I64) - (now.value - frame.phase_began) // _STALLED_SHARE
    before = minimum(maximum(faded, 0), limit - _PATIENCE_AGAIN * millisecond)  # it starts undefined
    with while_(lambda: frame.gone.equals(0) & pending()):
        with when(frame.idle_at >= frame.idle_end):
            isa.pause()
            now.value = isa.clock()
            with when(judged & (before + now.value - due > limit) & pending()):
                frame.gone = 1
        with when(frame.idle_at < frame.idle_end):
            for gap in (0, frame.idle_gap):
                prefetch_range(frame.weights + frame.idle_at + gap, _IDLE_STEP_BYTES)
            frame.idle_at += _IDLE_STEP_BYTES
    stalls.store(before + select(judged, maximum(now.value - due, 0), 0))
