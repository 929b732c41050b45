"""What fills a new bundle's folder: a module for each target, and the archives that those share."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kilnlm_exporter.bundling.modules import ModuleMaker, backend_for, file_for
from kilnlm_exporter.bundling.precision import WIDENED_TYPE, StoredSource
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import File, Module, NGramArchive
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_toolchain.backends.interface import ModuleSpec, Parameter
from kilnlm_toolchain.backends.target import Target
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, row_blocks
from kilnlm_toolchain.weights.archive import write_archive

NGRAM_ARCHIVE = "model-ngrams.irpa"


class Contents:
    """Everything is compiled before any weight is read, so that a refusal comes soon."""

    def __init__(self, folder: Path, maker: ModuleMaker, weights: str, end_tokens: Iterable[int]) -> None:
        self._folder, self._maker, self._weights = folder, maker, weights
        stop = np.array(abi.stop_list(end_tokens), np.int32)
        self._end_tokens = Parameter(abi.END_TOKENS_PARAMETER, stop.nbytes, [stop])
        self._archives: dict[str, list[Parameter]] = {}
        self.ngrams: NGramArchive | None = None

    def compile(
        self,
        targets: Sequence[Target],
        source: WeightSource,
        step_of: Callable[[Mapping[str, Weight]], Step],
        spec_for: Callable[[Step, Target], ModuleSpec],
    ) -> dict[str, Module]:
        """`step_of` takes the tensors in the types that a backend will store."""
        modules, kernels = {}, self._maker.kernels
        layouts: dict[str, tuple[Step, list[str]]] = {}  # each one's step and archives
        for target in targets:
            backend = backend_for(target, kernels)
            if backend.ARCHIVE not in layouts:
                stored = StoredSource(source, backend.NATIVE_TYPES, self._weights)
                _tell_of_widening(stored.widened, target.device if kernels == "custom" else kernels)
                step, own = step_of(stored.tensors), dict[str, list[Parameter]]()
                for parameter in [*backend.parameters(step, stored), self._end_tokens]:
                    own.setdefault(file_for(step, parameter.archive or backend.ARCHIVE), []).append(parameter)
                layouts[backend.ARCHIVE] = step, list(own)
                self._archives |= own
                if step.ngrams:
                    self.ngrams = NGramArchive(NGRAM_ARCHIVE, step.ngrams)
                    self._archives[NGRAM_ARCHIVE] = [ngram_parameter(step.ngrams, stored)]
            step, archives = layouts[backend.ARCHIVE]
            modules[target.name] = self._maker.compile(spec_for(step, target), archives, self._folder)
        return modules

    def pack(self) -> dict[str, File]:
        files = {}
        for name, parameters in self._archives.items():
            with self._maker.stages(f"Packing {name}", sum(each.size for each in parameters)) as advance:
                files[name] = write_archive(self._folder / name, parameters, advance)
        return files


def ngram_parameter(table: NGrams, source: WeightSource) -> Parameter:
    blocks = (source.read(table.name, *rows) for rows in row_blocks(source.tensors[table.name]))
    return Parameter(abi.NGRAM_PARAMETER, table.size, blocks)


def _tell_of_widening(widened: Mapping[str, int], kernels: str) -> None:
    if widened:
        types = ", ".join(f"{count} {type}" for type, count in widened.items())
        message = (
            f"The {kernels} kernels do not read every type, so {types} matrices widen to {WIDENED_TYPE}."
        )
        warnings.warn(message, stacklevel=4)
