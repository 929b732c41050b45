"""Everything that is decided for one module, before any text is written."""

from kilnlm_toolchain.backends.cuda.gpu import Gpu
from kilnlm_toolchain.backends.cuda.kind import Kind
from kilnlm_toolchain.backends.cuda.kinds import CHOICE, describe
from kilnlm_toolchain.backends.cuda.memory import StateLayout
from kilnlm_toolchain.backends.cuda.table import lower, validate
from kilnlm_toolchain.backends.cuda.targets import level_of
from kilnlm_toolchain.backends.cuda.weights import WeightLayout
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.ir.schedule import ROWS, Rows

CHUNK = 512  # the most rows in one call, unless redecode needs more
_CHUNK_MULTIPLE = 128  # a GEMM task's rows


class Program:
    def __init__(self, spec: ModuleSpec) -> None:
        step = spec.step
        self.spec, self.gpu = spec, Gpu(level_of(spec.target))
        rows = max(min(CHUNK, step.context), spec.seq if "redecode" in spec.graphs else 1)
        self.weights = WeightLayout(step)
        self.table = lower(step, self.weights, rows + -rows % _CHUNK_MULTIPLE)
        validate(self.table)
        described = [describe(op, step, self.table.chunk, self.gpu, spec.schedule) for op in step.ops]
        described.append(dict.fromkeys(ROWS, CHOICE))
        self.kinds: list[dict[Rows, Kind]] = []
        for kind in described:
            if kind not in self.kinds:
                self.kinds.append(kind)
        self.kind_of = [self.kinds.index(kind) for kind in described]
        many = [kind["9+"] for kind in self.kinds]
        split_bytes = self.gpu.blocks * max(kind.split_bytes for kind in many)
        self.state = StateLayout(step, self.table, split_bytes, max(kind.input_bytes for kind in many))
        self.segment_rows = min(kind.segment_rows or self.table.chunk for kind in many)
        launches = {knobs.launch for kind in self.kinds for m in ROWS[:2] if (knobs := kind[m].knobs)}
        self.persistent = launches == {"persistent"}

    def kind(self, op: int, m: Rows) -> Kind:
        return self.kinds[self.kind_of[op]][m]
