"""The public functions of `kilnlm_runtime.bundle.abi`, written once over a backend's private ones.

A backend defines these:

    @scratch_end(lean: i1) -> index     the byte at which its scratch ends; see `caches.scratch_start`
    @open(lean: i1, state) -> state     readies the scratch of a new state, whose bytes may be anything
    @dispatch                           which does every kind of step; see mlir/dispatch.mlir

In place of the last, it may define `@run_NAME` with NAME's signature for each step function that it has, and
`@run_successors(rows, state) -> (tensor<?xi32>, state)`, the greedy successor of every row.
"""

from collections.abc import Collection
from enum import IntEnum
from itertools import takewhile
from pathlib import Path

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import HEADER_BYTES, UNIT, SequenceState
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.ir.paging import scratch_start
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.module.mlir_text import Body, fill

ROWS = "tensor<3x?xi32>"
STATE = "tensor<?xi8>"
STOP = f"tensor<{abi.STOP_TOKENS}xi32>"
LINES = "tensor<?x?xi32>"
_DISPATCHED = ("choose", "prefill", "decode", "sample", "logits", "hidden", "residual", "profile")
_DRAFTING = ("draft", "draft_logits", "speculate")
_VIEW = "!hal.buffer_view"
_TABLE = "tensor<?x?x?xi32>"
_TEMPLATES = Path(__file__).with_name("mlir")
_MOST_UNITS = 1 << 30  # so that places are i32


class Output(IntEnum):
    TOKENS = 0  # i32 [step][row from `first` on], greedy
    LOGITS = 1  # f32 [row from `first` on][vocab]
    RESIDUAL = 2  # f32 [row][width]
    TICKS = 3  # i64 [op]
    SAMPLES = 4  # i32 [step][row from `first` on][word]
    HIDDEN = 5  # f32 [row from `first` on][width]
    DRAFTS = 6  # as TOKENS, from the draft's ops. No token stops them, unless it is negative.
    DRAFT_LOGITS = 7  # as LOGITS, from the draft's ops
    ROUNDS = 8  # i32 [step, and one more][word], as `speculate` gives them


def entry_functions(
    spec: ModuleSpec,
    state: SequenceState,
    chunk: int,
    batch: int,
    own: Collection[str] = (),
    lean: bool = False,
) -> tuple[str, tuple[str, ...]]:
    """The MLIR of the entry points, and their names. `chunk` and `batch` are as in the plan.

    `own` names the step functions of a backend with no `@dispatch`. `lean` says that a lean state differs.
    """
    step = spec.step
    private = [
        _fixed_state(state, chunk),
        fill(
            _TEMPLATES / "state.mlir",
            unit=UNIT,
            most_units=_MOST_UNITS,
            caches=len(state.caches),
            header_bytes=HEADER_BYTES,
            table_bytes=scratch_start(state, spec.step.context) - HEADER_BYTES,
            # The count of rows that have details. Without those, an unused word of the header.
            details_word=scratch_start(state, step.context) // 4 if step.given_width else 1,
            slot_context=spec.slot_context,
            scope=abi.PARAMETER_SCOPE,
            end_tokens=abi.END_TOKENS_PARAMETER,
            stop=STOP,
        ),
    ]
    if not own:
        limits = {"chunk": chunk, "batch": batch, "context": step.context, "most": abi.MAX_ALTERNATIVES}
        widths = {"record_fields": len(abi.SamplingField), "mask_words": abi.mask_words(step.vocab)}
        shapes = {"vocab": step.vocab, "width": step.width, "stream_width": step.residual.width, "stop": STOP}
        ops = {"ops": len(step.ops), "ops_before_head": len(step.ops) - 1}
        outputs = {output.name.lower(): output.value for output in Output}
        values = {**limits, **widths, **shapes, **ops, **outputs}
        private += [fill(_TEMPLATES / name, **values) for name in ("dispatch.mlir", "choose.mlir")]
        if step.draft:
            private.append(fill(_TEMPLATES / "draft.mlir", **values, draft_rows=abi.DRAFT_ROWS))
    public, seq_mark = {}, step.vocab if 0 < step.short_context < spec.seq else 0
    if "redecode" in spec.graphs:
        public["redecode_cached"] = _redecode_cached(state, spec.seq, seq_mark)
    if "kv" in spec.graphs:
        answer = "plain" if own or (state.recurrent and not state.rewind) else "drafted"
        run = 4 if spec.target.device == "cpu" else 64  # steps between looks for a draft, which cost under 1%
        most_rows = batch if spec.target.device == "cpu" else FEW_ROWS  # more would round differently
        most_rows = min(most_rows, state.rewind + 1) if state.recurrent else most_rows
        private.append(fill(_TEMPLATES / f"{answer}_answer.mlir", stop=STOP, run=run, most_rows=most_rows))
        names = ["new_state", *["new_lean_state"] * lean, "new_pool", "map_pages", "copy_pages"]
        names += _DRAFTING if step.draft else ()
        public |= {name: _forwarder(name, spec) for name in (*names, *(own or _DISPATCHED))}
    whole = {"seq": spec.seq, "chunk": chunk, "stop": STOP, "bad_row": abi.BAD_ROW}
    whole |= {"context": spec.fixed_context or step.context, "longest": spec.slot_context}
    whole |= {"short_context": step.short_context or step.context, "vocab": step.vocab, "seq_mark": seq_mark}
    for function in ("generate" if graph == "kv" else graph for graph in spec.graphs):
        for name, is_lean in [(function, "false"), *[(f"lean_{function}", "true")] * lean]:
            public[name] = fill(_TEMPLATES / f"{function}.mlir", name=name, lean=is_lean, **whole)
    return "\n".join([*private, *public.values(), spec.target.guard()]), tuple(public)


def encoder_entry_functions(spec: ModuleSpec, chunk: int) -> str:
    """An encoder's, over the private functions that mlir/encoder.mlir names."""
    step, floats = spec.step, "tensor<?x?xf32>"
    sizes = {"width": step.width, "ops": len(step.ops), "group": step.group, "given_width": step.given_width}
    text = fill(
        _TEMPLATES / "encoder.mlir",
        chunk=chunk,
        floats_argument=f", %floats: {floats}" if step.given_width else "",
        floats_otherwise="" if step.given_width else f"%floats = util.call @no_floats() : () -> {floats}",
        **sizes,
    )
    return "\n".join([text, spec.target.guard()])


def _signature(name: str, spec: ModuleSpec) -> tuple[dict[str, str], list[str]]:
    """A function's named arguments, and its results."""
    step, run = spec.step, {"steps": "i32", "stop": STOP}
    state_functions = {
        "new_state": {"slots": "i32"},
        "new_lean_state": {"slots": "i32"},
        "new_pool": {"units": "i32", "lean": "i32"},
        "map_pages": {"table": _TABLE, "state": STATE},
        "copy_pages": {"source": STATE, "from": "i32", "to": "i32", "units": "i32", "state": STATE},
    }
    if name in state_functions:
        return state_functions[name], [STATE]
    choice = {"skip": "i32", **run, "records": LINES, "masks": LINES, "alternatives": "i32"}
    drafting = {"steps": "i32", "vocabulary": "i32"}
    arguments, results = {
        "choose": (choice, ["tensor<?x?x?xi32>", "tensor<1xi32>"]),
        "prefill": ({}, ["tensor<1xi32>"]),
        "decode": (run, [LINES, "tensor<1xi32>"]),
        "sample": (run | {"records": LINES}, [LINES, "tensor<1xi32>"]),
        "logits": ({"skip": "i32"}, [f"tensor<?x{step.vocab}xf32>"]),
        "hidden": ({"skip": "i32"}, [f"tensor<?x{step.width}xf32>"]),
        "residual": ({"ops": "i32"}, [f"tensor<?x{step.residual.width}xf32>"]),
        "profile": ({}, [f"tensor<{len(step.ops)}xi64>"]),
        "draft": (drafting, [LINES]),
        "draft_logits": ({}, [f"tensor<?x{step.vocab}xf32>"]),
        "speculate": (drafting | {"stop": STOP, "records": LINES, "alternatives": "i32"}, [LINES]),
    }[name]
    return {"rows": ROWS, **arguments, "state": STATE}, [*results, STATE]


def _forwarder(name: str, spec: ModuleSpec) -> str:
    (arguments, results), body = _signature(name, spec), Body()
    passed, types = ", ".join(f"%{argument}" for argument in arguments), ", ".join(results)
    call = f"util.call @run_{name}({passed}) : ({', '.join(arguments.values())}) -> ({types})"
    body.statement(f"util.return {', '.join(body.define_all(call, len(results)))} : {types}")
    declared = ", ".join(f"%{argument}: {type}" for argument, type in arguments.items())
    return body.function(f"util.func public @{name}({declared}) -> ({types})")


def _redecode_cached(state: SequenceState, seq: int, seq_mark: int) -> str:
    """With recurrent layers it has a second slot, for a copy of their state."""
    before = list(takewhile(lambda cache: not cache.recurrent, state.caches))
    return fill(
        _TEMPLATES / "redecode_cached.mlir",
        seq=seq,
        seq_mark=seq_mark,
        no_token=abi.NO_TOKEN,
        compute=f"(index, index, {_VIEW}, {_VIEW}, {_VIEW}) -> ({_VIEW}, {_VIEW})",
        slots=1 + state.recurrent,
        recurrent=str(state.recurrent).lower(),
        recurrent_at=2 * state.pages(seq) * sum(map(state.page_units, before)),
        recurrent_units=sum(state.page_units(cache) for cache in state.caches if cache.recurrent),
    )


def _fixed_state(state: SequenceState, chunk: int) -> str:
    """A state whose slots have their pages for good. With `forgets`, a window's pages are a ring."""
    body = Body()

    def arith(name: str, *operands: str) -> str:
        return body.define(f"arith.{name} {', '.join(operands)} : index")

    zero, caches = body.constant(0), body.constant(len(state.caches))
    pages = arith("ceildivui", "%positions", body.constant(state.page_positions))
    start = end = body.define("util.call @pool_start(%lean) : (i1) -> index")
    table_type = f"{_TABLE}{{{caches}, %slots, {pages}}}"
    parts = []
    for cache in state.caches:
        own, units = pages, body.constant(state.page_units(cache))
        if cache.recurrent:
            own = body.constant(1)
        elif cache.window:
            ring = body.constant(state.live_pages(cache, 1 << 31, chunk))
            own = arith("select", "%forgets", arith("minui", ring, pages), pages)
        parts.append(", ".join([end, "%slots", pages, own, units]))
        end = arith("addi", end, arith("muli", "%slots", arith("muli", own, units)))
    pool = body.define(f"util.call @pool({arith('subi', end, start)}, %lean) : (index, i1) -> {STATE}")
    table = body.define(f"flow.tensor.empty : {table_type}")
    for index, part in enumerate(parts):
        lines = body.define(
            f"util.call @fixed_lines({part}) : ({', '.join(['index'] * 5)}) -> tensor<1x?x?xi32>"
        )
        table = body.define(
            f"flow.tensor.update {lines}, {table}[{body.constant(index)}, {zero}, {zero}] : "
            f"tensor<1x?x?xi32>{{%slots, {pages}}} -> {table} as {table_type}"
        )
    mapped = body.define(f"util.call @run_map_pages({table}, {pool}) : ({_TABLE}, {STATE}) -> {STATE}")
    arguments = {"%slots": "index", "%positions": "index", "%forgets": "i1", "%lean": "i1"}
    return body.private_function("fixed_state", arguments, {mapped: STATE})
