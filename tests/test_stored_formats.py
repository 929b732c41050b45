"""What a release wrote must open in every later one.

`kilnlm recompile` puts new kernels over an old archive, so a changed layout would silently go wrong.
If a test here fails, keep its data, raise the format version, and add a migration.
"""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kilnlm_runtime.manifest import parse_manifest
from kilnlm_toolchain.backend import ModuleSpec
from kilnlm_toolchain.cpu import backend as cpu
from kilnlm_toolchain.cuda import backend as cuda
from kilnlm_toolchain.cuda.program import Program
from kilnlm_toolchain.schedule import Schedule
from kilnlm_toolchain.step import Step
from kilnlm_toolchain.targets import resolve_target
from tests.toolchain.cpu.float64 import Builder

VERSION_1 = Path(__file__).with_name("version_1")
FLOATS_AND_COMMON = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K")


def fixed_bytes(step):
    tensors = {tensor.name: tensor for tensor in step.tensors}

    def read(name, start, stop):
        raw = hashlib.shake_128(name.encode()).digest(tensors[name].size)
        return np.frombuffer(raw, np.uint8).reshape(tensors[name].rows, -1)[start:stop]

    return SimpleNamespace(tensors=tensors, read=read)


@pytest.mark.parametrize(
    ("backend", "types", "expected"),
    [
        (cpu, (*FLOATS_AND_COMMON, "Q4_1", "Q5_1", "Q5_K", "IQ4_NL"), "f99d996e13a73b42"),
        (cuda, FLOATS_AND_COMMON, "635eef086197da41"),
    ],
    ids=["cpu", "cuda"],
)
def test_weights_are_laid_out_as_in_version_1(backend, types, expected):
    builder = Builder(70, 512)
    for type in types:
        builder.project(builder.stream, [(45, type)], norm=True, bias=True)
    builder.project(builder.stream, [(1100, "Q8_0"), (1100, "Q4_K")], gate="silu")
    step = builder.finish(context=8)
    (parameter,) = backend.parameters(step, fixed_bytes(step))
    packed = b"".join(block.tobytes() for block in parameter.blocks)
    assert hashlib.sha256(packed).hexdigest()[:16] == expected


def test_a_manifest_step_and_schedule_of_version_1_still_compile():
    manifest = parse_manifest((VERSION_1 / "manifest.json").read_bytes(), VERSION_1)
    step = msgspec.json.decode((VERSION_1 / "model.step.json").read_bytes(), type=Step)
    schedule = msgspec.convert(manifest.schedule, Schedule)

    def spec(target):
        return ModuleSpec(step, resolve_target(target), manifest.graphs, manifest.seq, schedule)

    plan = cpu.emit(spec("x86-64-v3")).plan
    assert set(plan.entry_points) >= set(manifest.targets["x86-64-v3"].plan.entry_points)
    assert all(choice["tile"] == 64 for choice in plan.choices.values())
    assert not Program(spec("cuda-sm_80")).persistent
