"""Compile a bare step for a GPU on one machine, and run it with seeded weights on another."""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from kilnlm_exporter.bundling.contents import ngram_parameter
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.fitting import split_fit
from kilnlm_toolchain.backends.cuda import backend as custom
from kilnlm_toolchain.backends.cuda import host_module
from kilnlm_toolchain.backends.interface import Backend, ModuleSpec, Parameter
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.ir.paging import details_bytes, scratch_start
from kilnlm_toolchain.ir.schedule import EMPTY, Schedule
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.module.compiler import compile_module
from kilnlm_toolchain.weights.archive import write_archive
from tests.support.handmade import tensors_of
from tests.support.seeded import SeededSource

_SEQ = 64
HOST_THREADS = 8  # beside a split module


def compile_step(
    folder: Path,
    name: str,
    step: Step,
    target: str,
    schedule: Schedule = EMPTY,
    backend: Backend = custom,
    split: bool = False,
) -> None:
    emitted = backend.emit(ModuleSpec(step, resolve_target(target), ("kv",), _SEQ, schedule, split=split))
    folder.mkdir(parents=True, exist_ok=True)
    compile_module(emitted.mlir, emitted.flags, folder / f"{name}.vmfb")
    for host in emitted.hosts:
        compile_module(host.mlir, host.target.flags, folder / f"{name}-{host.target.name}.vmfb")
    (folder / f"{name}.json").write_bytes(msgspec.json.encode((step, emitted.plan)))


def load_bare(
    folder: Path, name: str, backend: Backend = custom, source: type[SeededSource] = SeededSource
) -> tuple[Step, Plan, LoadedModule]:
    step, plan = msgspec.json.decode((folder / f"{name}.json").read_bytes(), type=tuple[Step, Plan])
    stop, weights, ngrams = np.array(abi.stop_list([]), np.int32), source(tensors_of(step)), None
    parameters = backend.parameters(step, weights)
    with tempfile.TemporaryDirectory() as temporary:
        archive, table = Path(temporary) / "weights.irpa", Path(temporary) / "ngrams.irpa"
        write_archive(archive, [*parameters, Parameter(abi.END_TOKENS_PARAMETER, stop.nbytes, [stop])])
        if step.ngrams:
            write_archive(table, [ngram_parameter(step.ngrams, weights)])
            ngrams = NGramFile(table, step.ngrams, plan.chunk)
        placement = host = None
        if plan.split:
            placement = split_fit(plan, step.context, step.context, Cuda.spare_memory()).placement
            tier = next(tier for tier in host_module.TARGETS if tier.runs_here())
            host = LoadedModule(folder / f"{name}-{tier.name}.vmfb", threads=HOST_THREADS)
        options = {"ngrams": ngrams, "placement": placement, "host_module": host}
        return step, plan, LoadedModule(folder / f"{name}.vmfb", archive, device="cuda", **options)


def load_seeded(
    folder: Path, name: str, backend: Backend = custom, source: type[SeededSource] = SeededSource
) -> tuple[Step, Engine]:
    step, plan, module = load_bare(folder, name, backend, source)
    return step, Engine(module, plan, step.vocab, step.context, _SEQ)


def leave_free(gib: float) -> float:
    """Hold the rest of the GPU's memory until this process ends. Returns the GiB that are then free."""
    driver.ask("cuMemAlloc_v2", ctypes.c_size_t(Cuda.spare_memory() - int(gib * 2**30)), type=ctypes.c_uint64)
    return Cuda.spare_memory() / 2**30


@contextmanager
def on_few_blocks(step: Step, engine: Engine, count: int) -> Iterator[None]:
    """As on a GPU with so many multiprocessors."""
    at = scratch_start(engine.plan.state, step.context) + details_bytes(step) + 8  # Control::blocks
    memory, before = engine.slots.pool._addresses, np.zeros(1, np.int32)
    memory.read(at, before)
    memory.write(at, np.array([count], np.int32))
    try:
        yield
    finally:
        memory.write(at, before)
