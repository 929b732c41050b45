"""A CPU's ceilings, from kernels that do nothing else: the fastest read, and one instruction's peak."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from pathlib import Path

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_toolchain.backends.cpu.executable import executable
from kilnlm_toolchain.backends.cpu.isa import isa_of
from kilnlm_toolchain.backends.cpu.kernels.streams import LEAD_BYTES, page_head
from kilnlm_toolchain.backends.cpu.language import LINE, Library, Variable, loop, prefetch, when
from kilnlm_toolchain.backends.cpu.machine import form_for
from kilnlm_toolchain.backends.cpu.values import F32, I32, Value, constant, multiply_add, pointer_to
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.backends.target import Target
from kilnlm_toolchain.benchmark.ceilings import fastest
from kilnlm_toolchain.module.compiler import compile_module
from kilnlm_toolchain.module.mlir_text import fill
from kilnlm_toolchain.weights.archive import write_archive

_READ_BYTES = 512 << 20  # far more than a CPU's caches
# Streams, bytes to prefetch ahead, and whether pages are started early, as the kernels do.
_READS = list(itertools.product((1, 2, 4, 8), (0, 1024, 4096), (False, True)))
_CHAINS, _TURNS = 12, 4 << 20


class CpuLimits:
    """`type` is that of the weights, which decides the instruction. Memory is mapped as a model's is."""

    def __init__(self, target: Target, threads: int, type: str) -> None:
        self._isa, self._threads = isa_of(target), threads
        self._form, self._products = form_for(self._isa, type), 0
        sizes = {"size": _READ_BYTES, "out_words": abi.MAX_THREADS * LINE // 4, "scope": abi.PARAMETER_SCOPE}
        mlir = executable(Library(None), self._run, ("data", "out"), ("out",), ("kind",))
        block = np.ones(1 << 20, np.uint8)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            vmfb, archive = Path(folder, "limits.vmfb"), Path(folder, "limits.irpa")
            compile_module(mlir + fill(Path(__file__).with_suffix(".mlir"), **sizes), target.flags, vmfb)
            write_archive(archive, [Parameter("data", _READ_BYTES, [block] * (_READ_BYTES // block.size))])
            self._module = LoadedModule(vmfb, archive, threads=threads)
        self._best_read = min(range(len(_READS)), key=lambda kind: fastest(self._call(kind)))

    def bandwidth(self) -> float:
        """Bytes in a second."""
        return _READ_BYTES / fastest(self._call(self._best_read))

    def peak(self) -> float:
        """Operations in a second, two for each product."""
        return 2 * self._products * _CHAINS * _TURNS * self._threads / fastest(self._call(len(_READS)))

    def _call(self, kind: int) -> Callable[[], object]:
        return partial(self._module.call, "run", kind)

    def _run(self, data: Value, out: Value, kind: Value, worker: Value, workers: Value) -> None:
        own = pointer_to(out) + worker * LINE
        for index, (streams, ahead, early) in enumerate(_READS):
            with when(kind.equals(index)):
                length = constant(_READ_BYTES // (streams * LINE)) // workers * LINE
                own.store(
                    self._read(pointer_to(data) + worker * streams * length, length, streams, ahead, early)
                )
        with when(kind.equals(len(_READS))):
            own.store(self._multiply(pointer_to(data)))

    def _read(self, start: Value, length: Value, streams: int, ahead: int, early: bool) -> Value:
        type = I32[self._isa.lanes]
        seen = Variable(constant(0, type))
        for at in loop(0, length, LINE):
            for line in (start + (at + stream * length) for stream in range(streams)):
                if ahead:
                    prefetch(line + ahead, level=1 if early else 2)
                if early:
                    prefetch(page_head(line + LEAD_BYTES))
                seen.value |= reduce(or_, ((line + part).load(type) for part in range(0, LINE, type.size)))
        return seen.value

    def _multiply(self, data: Value) -> Value:
        """Independent chains, enough to hide the instruction's latency."""
        isa, type = self._isa, I32[self._isa.lanes]
        one = data.load(type) & 1 | 0x3F803F80  # LLVM must not know it
        sums = [Variable((data + chain * LINE).load(type) | one) for chain in range(_CHAINS)]
        for _ in loop(0, _TURNS):
            for sum in sums:
                if self._form == "floats":
                    result, count = multiply_add(one.bits_as(F32), 0.5, sum.value.bits_as(F32)), isa.lanes
                elif self._form == "pairs":
                    result, count = isa.dot_pairs(one, one, sum.value.bits_as(F32)), 2 * isa.lanes
                else:
                    result, count = isa.byte_products(sum.value, one)
                sum.value, self._products = result.bits_as(I32), count
        return reduce(or_, (sum.value for sum in sums))
