"""Hand-made steps, compiled for Vulkan."""

from functools import cached_property

import numpy as np
import pytest

from kilnlm_runtime.bundle.abi import END_TOKENS_PARAMETER, NGRAM_PARAMETER
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_toolchain.backends.interface import ModuleSpec, Parameter
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.backends.vulkan import backend
from kilnlm_toolchain.ir.schedule import EMPTY
from kilnlm_toolchain.module.compiler import compile_module
from kilnlm_toolchain.weights.archive import write_archive
from tests.support.float64 import Compiled
from tests.support.handmade import Source, tensors_of


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


class OnVulkan(Compiled):
    on_x86 = rounds_to_bf16 = False

    def __init__(self, step, folder, source=Source):
        self.step, self.folder, self.source = step, folder, source(tensors_of(step))
        emitted = backend.emit(ModuleSpec(step, resolve_target("vulkan"), ("kv",), 8, EMPTY))
        self.plan = emitted.plan
        compile_module(emitted.mlir, emitted.flags, folder / "module.vmfb")
        end_tokens = Parameter(END_TOKENS_PARAMETER, 64, [np.full(16, -1, np.int32)])
        write_archive(folder / "model.irpa", [*backend.parameters(step, self.source), end_tokens])
        if table := step.ngrams:
            rows = self.source.read(table.name, 0, table.rows)
            write_archive(folder / "ngrams.irpa", [Parameter(NGRAM_PARAMETER, table.size, [rows])])

    def module(self, threads=1):
        return self._module

    @cached_property
    def _module(self):
        table, folder = self.step.ngrams, self.folder
        ngrams = table and NGramFile(folder / "ngrams.irpa", table, self.plan.chunk)
        return LoadedModule(folder / "module.vmfb", folder / "model.irpa", device="vulkan", ngrams=ngrams)
