"""Write the MLIR: the kernels' executable, and the sequences of dispatches that mlir/module.mlir calls."""

from pathlib import Path
from string import Template

from kilnlm_runtime import abi
from kilnlm_toolchain import entry_points
from kilnlm_toolchain.cuda import weights
from kilnlm_toolchain.cuda.gpu import WARPS
from kilnlm_toolchain.cuda.program import Kernel, Program
from kilnlm_toolchain.cuda.source import SUFFIXES
from kilnlm_toolchain.entry_points import STATE
from kilnlm_toolchain.schedule import Rows
from kilnlm_toolchain.step import Attend

Value = int | str  # a constant, or the name of a value
_FLASH_ROWS = 64
_SAMPLED_RUN = 8  # steps that are submitted together
_FEW_ROWS: dict[Rows, range] = {"1": range(1, 2), "2-8": range(2, abi.MAX_BATCH + 1)}
_BINDINGS = {
    "r": "#hal.pipeline.binding<storage_buffer, ReadOnly>",
    "w": "#hal.pipeline.binding<storage_buffer>",
}


def executable(ptx: str, kernels: list[Kernel]) -> str:
    exports = "".join(
        Template(_read("export.mlir")).substitute(
            vars(kernel), ordinal=ordinal, bindings=", ".join(_BINDINGS[each] for each in kernel.bindings)
        )
        for ordinal, kernel in enumerate(kernels)
    )
    text = ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\t", " ")
    target = '#hal.executable.target<"cuda", "cuda-nvptx-fb">'
    objects = f'objects = <{{{target} = [#hal.executable.object<{{data = "{text}"}}>]}}>'
    return f"hal.executable.source private @kernels <{objects}> {{\n{exports}}}\n"


def functions(program: Program) -> str:
    spec, state = program.spec, program.state
    fixed = Template(_read("module.mlir") + _read("sample.mlir") * program.persistent).substitute(
        run=_SAMPLED_RUN,
        scope=abi.PARAMETER_SCOPE,
        parameter=weights.PARAMETER,
        weights=_weights_type(program),
        scratch_bytes=state.scratch_bytes,
        gemm_scratch_bytes=program.gemm_scratch_bytes,
        position_bytes=state.position_bytes,
        chunk=program.table.chunk,
        max_batch=abi.MAX_BATCH,
        context=spec.step.context,
        ops=len(spec.step.ops),
        ops_before_head=len(spec.step.ops) - 1,
        vocab=spec.step.vocab,
        width=spec.step.width,
        seq=spec.seq,
        stop=entry_points.STOP,
    )
    writers = (_run_few, _run_many, _pick_last, _pick_all, _head_logits, *[_sample_run] * program.persistent)
    return "\n".join([fixed, *(write(program) for write in writers)])


def _read(name: str) -> str:
    return (Path(__file__).with_name("mlir") / name).read_text()


def _weights_type(program: Program) -> str:
    return f"tensor<{program.weights.size}xi8>"


class _Function:
    """A private function that takes `%count` rows, and passes the state from dispatch to dispatch."""

    def __init__(self, program: Program, name: str, arguments: str = "", logits: bool = False) -> None:
        """With `logits`, it also makes those for `%wanted` rows."""
        self._program, self._state, self._logits, self._values = program, "%state", "", 0
        self._head = f"util.func private @{name}(%count: index, {arguments}%state: {STATE})"
        self._logits_type = f"tensor<?x{program.spec.step.vocab}xf32>"
        self._constants: dict[str, str] = {}
        self._lines = [
            f"%weights = util.global.load @weights : {_weights_type(program)}",
            f"%size = tensor.dim %state, {self._use(0, 'index')} : {STATE}",
        ]
        if logits:
            self._logits = self._compute(f"flow.tensor.empty : {self._logits_type}{{%wanted}}")

    def dispatch(
        self,
        kernel: str,
        grid: tuple[Value, Value],
        *constants: Value,
        logits: bool = False,
        read: tuple[str, str] | None = None,
    ) -> None:
        """`read` is the name and type of one more binding."""
        x, y = (self._use(value, "index") for value in grid)
        updated = [(self._state, STATE, "{%size}")] + [
            (self._logits, self._logits_type, "{%wanted}")
        ] * logits
        bindings = [
            ("%weights", _weights_type(self._program)),
            *((n, type + size) for n, type, size in updated),
        ]
        bindings += [read] if read else []
        operands = [*(name for name, _ in bindings), *(self._use(c, "i32") for c in constants)]
        types = [type for _, type in bindings]
        signature = f"({', '.join(types + ['i32'] * len(constants))})"
        results = ", ".join(name + size for name, _, size in updated)
        names = [self._new() for _ in updated]
        self._state, self._logits = names[0], names[1] if logits else self._logits
        call = f"@kernels::@{kernel}[{x}, {y}]({', '.join(operands)})"
        self._lines.append(f"{', '.join(names)} = flow.dispatch {call} : {signature} -> ({results})")

    def step(
        self,
        m: Rows,
        ops: range,
        first_step: Value = 0,
        steps: Value = 1,
        last_only: bool = False,
        y: Value = 1,
    ) -> None:
        grid = self._program.gpu.blocks, y
        self.dispatch(f"step_{SUFFIXES[m]}", grid, ops.start, ops.stop, first_step, steps, int(last_only))

    def blocks_of(self, rows: int) -> str:
        return self._compute(f"arith.ceildivui %count, {self._use(rows, 'index')} : index")

    def narrowed(self, value: str, plus: int = 0) -> str:
        total = self._compute(f"arith.addi {value}, {self._use(plus, 'index')} : index")
        return self._compute(f"arith.index_cast {total} : index to i32")

    def difference(self, first: str, second: str) -> str:
        return self._compute(f"arith.subi {first}, {second} : index")

    def only_if(self, value: str, among: range, size: Value = 1) -> str:
        """A grid's `size` if `value` is in the range, and else 0."""
        first, length, size, zero = (self._use(each, "index") for each in (among.start, len(among), size, 0))
        offset = self._compute(f"arith.subi {value}, {first} : index")
        inside = self._compute(f"arith.cmpi ult, {offset}, {length} : index")
        return self._compute(f"arith.select {inside}, {size}, {zero} : index")

    def text(self) -> str:
        types = ", ".join([self._logits_type] * bool(self._logits) + [STATE])
        returned = ", ".join(filter(None, [self._logits, self._state]))
        body = [*self._constants.values(), *self._lines, f"util.return {returned} : {types}"]
        return f"{self._head} -> ({types}) {{\n  " + "\n  ".join(body) + "\n}\n"

    def _compute(self, expression: str) -> str:
        self._lines.append(f"{(name := self._new())} = {expression}")
        return name

    def _new(self) -> str:
        self._values += 1
        return f"%{self._values}"

    def _use(self, value: Value, type: str) -> str:
        if isinstance(value, str):
            return value
        name = f"%c{value}_{type}"
        self._constants[name] = f"{name} = arith.constant {value} : {type}"
        return name


def _run_few(program: Program) -> str:
    ops = range(len(program.kind_of))
    name, argument = ("run_few", "%steps") if program.persistent else ("run_ops", "%step")
    function = _Function(program, name, f"{argument}: i32, ")
    for m, counts in _FEW_ROWS.items():
        chosen = function.only_if("%count", counts)
        if program.persistent:
            function.step(m, ops, steps="%steps", y=chosen)
        else:
            for op in ops:
                function.step(m, range(op, op + 1), first_step="%step", y=chosen)
    return function.text() + ("" if program.persistent else _read("per_op.mlir"))


def _sample_run(program: Program) -> str:
    arguments = "%wanted: index, %first: index, %length: index, %words: index, %records: tensor<?x?xi32>, "
    function, ops = _Function(program, "sample_run", arguments, logits=True), range(len(program.kind_of))
    left, sizes = function.difference("%length", "%first"), [*map(function.narrowed, ("%words", "%length"))]
    for offset in range(_SAMPLED_RUN):
        step = function.narrowed("%first", offset)
        due = function.only_if(left, range(offset + 1, program.spec.step.context + 1))
        for m, counts in _FEW_ROWS.items():
            function.step(m, ops, first_step=step, y=function.only_if("%count", counts, due))
        function.dispatch("logits_few", (program.gpu.blocks, due), 0, step, logits=True)
        records = "%records", "tensor<?x?xi32>{%count, %words}"
        function.dispatch("sample", ("%count", due), *sizes, step, logits=True, read=records)
    return function.text()


def _many_rows(function: _Function, program: Program, op: int) -> None:
    kind, number, traced = program.kind(op, "9+"), program.kind_of[op], program.spec.step.ops[op]
    if kind.template == "Gemm":
        function.dispatch(f"gemm_{number}", _prepare_gemm(function, program, op), op)
    elif isinstance(traced, Attend):
        function.dispatch(
            f"store_{number}", (-(-(traced.heads + 2 * traced.kv_heads) // WARPS), "%count"), op
        )
        rows = function.blocks_of(_FLASH_ROWS) if kind.template == "Flash" else "%count"
        function.dispatch(f"attend_{number}", (kind.tasks, rows), op)
    else:
        function.step("2-8", range(op, op + 1))


def _prepare_gemm(function: _Function, program: Program, op: int, x: Value = 1) -> tuple[Value, Value]:
    """Returns the GEMM's grid."""
    kind = program.kind(op, "9+")
    function.dispatch(f"prepare_{program.kind_of[op]}", (x, "%count"), op)
    return function.blocks_of(int(kind.constants["GEMM_ROWS"])), kind.tasks


def _run_many(program: Program) -> str:
    function = _Function(program, "run_many")
    for op in range(len(program.kind_of) - 1):
        _many_rows(function, program, op)
    return function.text()


def _pick_last(program: Program) -> str:
    function, ops = _Function(program, "pick_last"), len(program.kind_of)
    function.step("1", range(ops - 1, ops), last_only=True)
    return function.text()


def _pick_all(program: Program) -> str:
    function = _Function(program, "pick_all")
    _many_rows(function, program, len(program.kind_of) - 1)
    return function.text()


def _head_logits(program: Program) -> str:
    function = _Function(program, "head_logits", "%wanted: index, %skip: i32, ", logits=True)
    head, blocks = len(program.kind_of) - 1, program.gpu.blocks
    if program.kind(head, "9+").template != "Gemm":
        function.dispatch("logits_few", (blocks, 1), "%skip", 0, logits=True)
        return function.text()
    few, many = range(abi.MAX_BATCH + 1), range(abi.MAX_BATCH + 1, program.table.chunk + 1)
    function.dispatch("logits_few", (blocks, function.only_if("%wanted", few)), "%skip", 0, logits=True)
    x, y = _prepare_gemm(function, program, head, function.only_if("%wanted", many))
    grid = x, function.only_if("%wanted", many, y)
    function.dispatch(f"logits_{program.kind_of[head]}", grid, "%skip", head, logits=True)
    return function.text()
