"""What a family of kernels provides: a layout for the weights, and MLIR for a step."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

from kilnlm_runtime.bundle.manifest import Graph, Plan
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_toolchain.backends.targets import Target
from kilnlm_toolchain.ir.schedule import Overrides, Schedule, Shape
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.ir.tensors import WeightSource

SLOT_CONTEXT = 4096
MAX_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Parameter:
    """One entry of an archive. Its bytes are made block by block, as they are written."""

    name: str
    size: int
    blocks: Iterable[np.ndarray]


@dataclass(frozen=True)
class ModuleSpec:
    """Everything that a module is compiled from. No weights are needed."""

    step: Step
    target: Target
    graphs: tuple[Graph, ...]
    seq: int
    schedule: Schedule
    fixed_context: int | None = None  # if the export chose one

    @property
    def slot_context(self) -> int:
        """Positions in a slot from `new_state`."""
        return self.fixed_context or min(SLOT_CONTEXT, self.step.context)


@dataclass(frozen=True)
class Emitted:
    mlir: str  # self-contained: it names no other file
    flags: tuple[str, ...]  # for iree-compile
    plan: Plan


class Backend(Protocol):
    ARCHIVE: str  # the file that holds its layout
    LAYOUT: Versioned[Path]  # a migration writes a new archive in place of the one that it is given
    NATIVE_TYPES: frozenset[str]  # of matrices; the exporter widens the others first

    def parameters(self, step: Step, source: WeightSource) -> list[Parameter]:
        """Pack the weights. This needs neither torch nor a compiler, and depends on no schedule."""

    def emit(self, spec: ModuleSpec) -> Emitted:
        """Write the entry points that `kilnlm_runtime.bundle.abi` lists."""

    def candidates(self, shape: Shape) -> list[Overrides]:
        """Settings for `kilnlm tune` to try on a shape."""


def custom_backend(target: Target) -> Backend:
    return import_module(f"kilnlm_toolchain.backends.{target.device}.backend")
