"""Compile a bare step for a GPU on one machine, and run it with seeded weights on another."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from kilnlm_runtime import abi
from kilnlm_runtime.device import LoadedModule
from kilnlm_runtime.engine import Engine
from kilnlm_runtime.manifest import Plan
from kilnlm_toolchain.archive import write_archive
from kilnlm_toolchain.backend import Backend, ModuleSpec, Parameter
from kilnlm_toolchain.compiler import compile_module
from kilnlm_toolchain.cuda import backend as custom
from kilnlm_toolchain.schedule import EMPTY, Schedule
from kilnlm_toolchain.step import Step
from kilnlm_toolchain.targets import resolve_target
from scripts.seeded import SeededSource

_SEQ = 64


def compile_step(
    folder: Path, name: str, step: Step, target: str, schedule: Schedule = EMPTY, backend: Backend = custom
) -> None:
    emitted = backend.emit(ModuleSpec(step, resolve_target(target), ("kv",), _SEQ, schedule))
    folder.mkdir(parents=True, exist_ok=True)
    compile_module(emitted.mlir, emitted.flags, folder / f"{name}.vmfb")
    (folder / f"{name}.json").write_bytes(msgspec.json.encode((step, emitted.plan)))


def load_seeded(folder: Path, name: str, backend: Backend = custom) -> tuple[Step, Engine]:
    step, plan = msgspec.json.decode((folder / f"{name}.json").read_bytes(), type=tuple[Step, Plan])
    stop = np.array(abi.stop_list([]), np.int32)
    parameters = backend.parameters(step, SeededSource(step.tensors))
    with tempfile.TemporaryDirectory() as temporary:
        archive = Path(temporary) / "weights.irpa"
        write_archive(archive, [*parameters, Parameter(abi.END_TOKENS_PARAMETER, stop.nbytes, [stop])])
        module = LoadedModule(folder / f"{name}.vmfb", archive, "cuda")
    return step, Engine(module, plan, step.vocab, step.context, _SEQ)
