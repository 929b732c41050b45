"""What goes where, for a model that is larger than its GPU. The host's memory stands in for the GPU's."""

import ctypes
import functools
import time
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.bundling import modules
from kilnlm_exporter.bundling.trace import trace_step
from kilnlm_exporter.verify.inspect_bundle import inspect_bundle
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.split import ENTRY, SHARE_UNITS, TRAFFIC
from kilnlm_runtime.devices import host
from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.devices.placed import STREAMED_ROWS, Placed
from kilnlm_runtime.devices.placement import Placement
from kilnlm_runtime.engine.fitting import split_fit
from kilnlm_toolchain.backends.cuda import backend, program
from kilnlm_toolchain.backends.cuda.program import Program
from kilnlm_toolchain.backends.cuda.weights import WeightLayout
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.ir.schedule import EMPTY
from tests.support.gpu_cases import EVERY_CASE
from tests.support.presets import preset

GIB = 1 << 30
DRIVER = GIB // 2


def program_of(step):
    return Program(ModuleSpec(step, resolve_target("cuda-sm_86"), ("kv",), 16, EMPTY, split=True))


@functools.cache
def plan_of(name):
    config, weights = preset(name, "q4_k_m")
    return backend._plan(program_of(trace_step(config, weights.tensors, 32768, "f16")), ())


@pytest.fixture
def placed_in(monkeypatch):
    def placed_in(name, gpu, ram, context=None):
        monkeypatch.setattr(host, "available_memory", lambda: ram * GIB)
        plan, budget = plan_of(name), int(gpu * GIB) - DRIVER
        found = split_fit(plan, context, 32768, budget)
        taken = found.placement.gpu_bytes + plan.scratch_bytes + plan.state.bytes(found.positions)
        assert taken < budget and found.placement.host_bytes < ram * GIB
        hosted = {group.kind for group, slots in found.placement.groups if slots < group.count}
        return found, hosted, budget - taken

    return placed_in


def test_experts_leave_the_gpu_first_and_their_cache_takes_the_rest(placed_in):
    found, hosted, spare = placed_in("qwen3-30b-a3b,layers=24", 6, 32)
    assert hosted == {"table", "experts"} and spare < 0.3 * GIB
    assert len({slots for group, slots in found.placement.groups if group.kind == "experts"}) == 1
    assert "of experts" in str(found) and "which caches" in str(found)


def test_a_host_with_little_memory_has_no_copy_of_some_layers(placed_in):
    found, _, _ = placed_in("qwen3-30b-a3b,layers=24", 8, 6)
    assert {slots == 128 for group, slots in found.placement.groups if group.kind == "experts"} == {
        True,
        False,
    }


def test_dense_matrices_leave_only_once_the_table_has(placed_in):
    found, hosted, _ = placed_in("llama-3-8b", 6.3, 16)
    assert (hosted, found.positions) == ({"table"}, 8192)
    found, hosted, spare = placed_in("llama-3-8b", 6.3, 16, context=20000)
    assert (hosted, found.positions) == ({"table", "dense"}, 20000) and spare < 0.3 * GIB
    assert placed_in("llama-3-8b", 1.25, 16)[1] == {"table", "dense", "fixed"}


@pytest.mark.parametrize(("gpu", "ram"), [(3, 2), (0.8, 64)])
def test_a_model_that_cannot_fit_is_refused_with_the_sizes(placed_in, gpu, ram):
    sizes = (
        r"needs [45]\.\d GiB for [\d,]+ tokens, of which .* must be on the GPU. The GPU has .* and the host"
    )
    with pytest.raises(kilnlm.DeviceError, match=sizes):
        placed_in("llama-3-8b", gpu, ram)


class Memory:
    def __init__(self, size):
        self.bytes = np.zeros(size, np.uint8)
        self.address, self.back, self.await_writes = self.bytes.ctypes.data, Mock(), Mock()

    def start_writes(self, copies):
        for at, source, size in copies:
            ctypes.memmove(self.address + at, source, size)

    def write(self, at, data):
        self.bytes[at : at + data.nbytes] = data.view(np.uint8)

    def read(self, at, data):
        data.view(np.uint8)[:] = self.bytes[at : at + data.nbytes]


@pytest.fixture
def placed(traced, tmp_path):
    _, source, step = traced("hybrid_sm_80")
    program, weights = program_of(step), b"".join(map(bytes, WeightLayout(step).parameter(source).blocks))
    (tmp_path / "archive").write_bytes(bytes(100) + weights)
    split = program.directory.described()
    slots = tuple(2 if group.count > 1 else at % 3 == 1 for at, group in enumerate(split.groups))
    device = SimpleNamespace(pinned=lambda size: np.empty(size, np.uint8), addresses=Memory)
    placed = Placed(device, tmp_path / "archive", 100, Placement(split, slots), lambda *_: None)
    yield placed, program, weights
    placed.close()


def test_the_directory_leads_to_every_weight(placed):
    placed, program, weights = placed
    stored, offsets = WeightLayout(program.spec.step).offsets, program.directory.offsets
    matrices = {
        each.offset: (each, *group) for group in placed.placement.groups for each in group[0].matrices
    }
    for tensor, offset in stored.items():
        if offset not in matrices:
            assert (
                bytes(placed.directory[offsets[tensor] :][: tensor.size]) == weights[offset:][: tensor.size]
            )
            continue
        matrix, group, slots = matrices[offset]
        (entry,) = placed.directory[offsets[tensor] // 256 * ENTRY.itemsize :][: ENTRY.itemsize].view(ENTRY)
        held = matrix.size // group.count * (slots or group.kind != "dense")
        assert ctypes.string_at(int(entry["at"]), held) == weights[offset:][:held]
        if slots < group.count:
            assert ctypes.string_at(int(entry["host"]), matrix.size) == weights[offset:][: matrix.size]


def test_a_long_prompt_gets_the_experts_that_are_not_cached_one_shipment_ahead(placed):
    placed, _, weights = placed
    shipments, traffic = placed.placement.shipments, placed._memory.bytes[: TRAFFIC.itemsize].view(TRAFFIC)
    entries = placed.directory[: (1 + len(placed._held)) * ENTRY.itemsize].view(ENTRY)
    mixture = next(each.group for each in shipments if each.group.count > 1)
    uses = placed._uses(mixture).copy()
    uses["slot"] = -1, 1, 3, 0, -1
    placed._memory.write(placed._uses_at[mixture], uses)
    with placed.calling(STREAMED_ROWS):
        for number, (group, _, matrices) in enumerate(shipments):
            placed._streamer._reached[0], late = number + 1 << 32 | matrices[0].entry, time.monotonic() + 30
            wanted = {each.matrices[0].entry for each in shipments[number:][:2]}
            while not wanted <= set(traffic["arrived"][0].tolist()):
                assert time.monotonic() < late
                time.sleep(1e-3)
            missed = [0, 2, 4] if group == mixture else range(2 * (group.count > 1), group.count)
            for matrix in matrices:
                experts = np.frombuffer(weights, np.uint8, matrix.size, matrix.offset).reshape(
                    group.count, -1
                )
                sent = experts[missed].tobytes()
                assert ctypes.string_at(int(entries[matrix.entry]["staging"]), len(sent)) == sent
    assert not traffic["arrived"].any()


@pytest.mark.parametrize(("host_rate", "share"), [(3, 0.75), (1e-3, 1 / 16)])
def test_the_hosts_share_follows_the_rates(placed, host_rate, share):
    placed = placed[0]
    for _ in range(10):
        with placed.calling(1):
            traffic = placed.traffic.copy()
            traffic["tallies"][0, 1] = (1e7, 1e7), (1e7 * host_rate, 1e7)
            placed._memory.write(0, traffic)
    one_row, two_rows = placed.traffic["host_shares"][0, :2] / SHARE_UNITS
    assert (one_row, two_rows) == (0.5, pytest.approx(share, abs=0.01))


@pytest.mark.large
def test_a_large_export_has_a_split_module_and_inspect_says_what_goes_where(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "compile_kernels", lambda _: "// PTX")
    monkeypatch.setattr(modules, "LEAST_SPLIT_BYTES", 0)
    monkeypatch.setattr(
        program, "SPLIT_EXPERTS_CHUNK", program.CHUNK
    )  # or its scratch would outweigh the model
    monkeypatch.setattr(Cuda, "check", lambda *_: None)
    monkeypatch.setattr(Cuda, "spare_memory", lambda: 8 * GIB)
    model = EVERY_CASE["hybrid"].write(tmp_path / "model.gguf")
    bundle = Bundle(kilnlm.export(model, tmp_path / "bundle", ["cuda-sm_86"], cache=False))
    assert {"cuda-sm_86-split.vmfb", "cuda-sm_86-split-x86-64-v3.vmfb"} < bundle.manifest.files.keys()
    reports = [
        inspect_bundle(bundle.path, None, limit).targets["cuda-sm_86"]
        for limit in [0, *range(670 << 20, 800 << 20, 8 << 20), GIB]
    ]
    assert "must be on the GPU" in reports[0].obstacle and reports[-1].placement == "all on the GPU"
    assert any("of experts" in (each.placement or "") for each in reports)
    monkeypatch.setattr(host, "total_memory", lambda: 10 << 20)
    monkeypatch.setattr(Cuda, "check", Mock(side_effect=kilnlm.DeviceError("Too small.")))
    with pytest.raises(kilnlm.DeviceError, match=r"The host can hold 9.0 MiB of its 30\.\d MiB. Too small"):
        kilnlm.load(bundle.path)
