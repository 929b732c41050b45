"""The launches of the ops that multiply by matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kilnlm_toolchain.backends.interface import FLOAT_TYPES
from kilnlm_toolchain.backends.vulkan import formats
from kilnlm_toolchain.backends.vulkan.launch import ALL_ROWS, THREADS, Launch, Lines, on_matrices
from kilnlm_toolchain.backends.vulkan.places import TURN, Mode, Places
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.ir.step import Experts, Head, Linear, Norm, Project

_KEPT_BLOCKS, _ROUNDED_BYTES = 560, 48  # of a rounded input, that shared memory holds
_BLOCKS_AT_ONCE = 4  # that a thread has asked for, while it works on as many
_MANY_OUTPUTS = 8192  # from here on, workgroups of twice the size still fill a GPU
_GEMM_TILES, _GEMM_SUBGROUPS = 8, 4  # with eight subgroups, an H200 takes 1.7 times as long
_NARROW_ROWS = 64  # in a task of a GEMM that lacks many outputs
_EXPERT_ROWS = 32  # in a task of an expert's GEMM


@dataclass(frozen=True)
class _Product:
    x: object
    norm: Norm | None
    linears: Sequence[Linear]
    outs: Sequence[object]  # one for each, or one for a pair
    settings: dict[str, object]  # those that `finish` in projection.glsl reads
    experts: Experts | None = None
    rows: range = range(ALL_ROWS)

    @property
    def paired(self) -> bool:
        return len(self.outs) < len(self.linears)

    @property
    def closing(self) -> int:
        """How many of the input's rows belong to one of the call."""
        return self.experts.used if self.experts and "CLOSING" in self.settings else 0


def project(op: Project, places: Places, mode: Mode) -> list[Launch]:
    settings = _gate(op.gate) | {"residual": op.residual and places.of(op.residual)}
    outs = [places.of(out) for out in op.outs]
    return _launches(_Product(places.of(op.x), op.norm, op.linears, outs, settings), places, mode)


def head(op: Head, places: Places, mode: Mode) -> list[Launch]:
    vocab, launches = op.linear.matrix.rows, []
    each = min(-(-vocab // (128 * THREADS)), 8)
    bundle = 32 * -(-vocab // (32 * THREADS * each))
    logits = places.area("logits", 2 * THREADS * each * bundle, in_all=TURN)
    at_once = next(count for count in (16, 8) if bundle % (4 * count) == 0) if vocab > 8 * THREADS else 1
    choice = {"logits": logits, "winners": places.winners, "EACH": each, "BUNDLE": bundle, "AT_ONCE": at_once}
    product = _Product(places.of(op.x), op.norm, [op.linear], [logits], {"IN_HEAD": 1, "CAP": op.cap})
    for rows in turns(places, mode):
        launches += _launches(replace(product, rows=rows), places, _at_most(mode, TURN))
        launches.append(Launch("choose", choice, rows=rows))
    return launches


def experts(op: Experts, places: Places, mode: Mode) -> list[Launch]:
    """For few rows, the closing half adds up a row's experts. A GEMM leaves that to a launch of its own."""
    gemm = _takes_gemm(op.linears, mode)
    mode = _at_most(mode, _EXPERT_ROWS) if gemm else Mode(1)
    hidden = places.area("hidden", op.linears[-1].matrix.columns, op.used)
    routing = {"routes": places.of(op.routes), "EXPERTS": op.count, "USED": op.used}
    result: dict[str, object] = {"y": places.of(op.out), "residual": op.residual and places.of(op.residual)}
    out: object
    if gemm:
        most = 2 * places.chunk * op.used // mode.rows + op.count + 1
        routing |= {"order": places.area("order", op.used), "tasks": places.area("tasks", 4 * most, in_all=1)}
    settings = routing | _gate(op.gate) | {"OPENING": 1, "LINES_OF_ROW": op.used}
    opening = _launches(
        _Product(places.of(op.x), op.norm, op.linears[:-1], [hidden], settings, op), places, mode
    )
    if gemm:
        out, settings = places.area("outputs", op.out.width, op.used), {"LINES_OF_ROW": op.used}
    else:
        out, settings = result["y"], {"residual": result["residual"]}
    product = _Product(hidden, None, op.linears[-1:], [out], routing | settings | {"CLOSING": 1}, op)
    launches = opening + _launches(product, places, mode)
    if not gemm:
        return launches
    total = result | {"OP_EXPERTS": 1, "x": out, "USED": op.used, "Y_WIDTH": op.out.width, "FORMATS": ""}
    return [
        Launch("group", routing | {"ROWS": mode.rows}, along_x=(0, 1, 1)),
        replace(launches[0], waits=False),
        *launches[1:],
        Launch("elements", total, -(-op.out.width // THREADS)),
    ]


def turns(places: Places, mode: Mode) -> list[range]:
    most = places.chunk if mode.rows >= FEW_ROWS else mode.rows
    return [range(first, first + TURN) for first in range(0, most, TURN)]


def _at_most(mode: Mode, most: int) -> Mode:
    return Mode(min(mode.rows, most), mode.prompt, mode.matrices)


def _gate(gate: str | None) -> dict[str, object]:
    return {"GATE": gate, f"GATE_{gate.upper()}": 1} if gate else {}


def _takes_gemm(linears: Sequence[Linear], mode: Mode) -> bool:
    """A matrix that was left in F32 keeps its precision."""
    return bool(mode.matrices) and all(linear.matrix.type != "F32" for linear in linears)


def _launches(product: _Product, places: Places, mode: Mode) -> list[Launch]:
    """The matrices of each type have a launch, and those run side by side."""
    types, columns = [linear.matrix.type for linear in product.linears], product.linears[0].matrix.columns
    gemm, blocks = _takes_gemm(product.linears, mode), formats.block_count(columns)
    mode = mode if gemm else Mode(min(mode.rows, FEW_ROWS))
    joined = 1 if gemm else product.closing or 1
    common: dict[str, object] = {"x": product.x, "COLUMNS": columns, "JOINED": joined}
    common |= {"IN_HEAD": product.settings.get("IN_HEAD", 0)}
    common |= places.fields(product.norm, "norm") if product.norm else {}
    launches = []
    if mode.rows > 1 or joined * blocks + formats.table_bytes(types) // _ROUNDED_BYTES > _KEPT_BLOCKS:
        each = product.closing if gemm and product.closing else 1
        common["prepared"] = places.area("prepared", blocks * (16 if gemm else 12 * joined), each)
        common["factors"] = Lines(places.area("factors", each).place, 1)
        launches.append(Launch("prepare", common | {"HALVES": gemm}, each, rows=product.rows))
    parts = (
        [[0, 1]]
        if product.paired
        else [[at for at, x in enumerate(types) if x == own] for own in dict.fromkeys(types)]
    )
    for number, part in enumerate(parts):
        outs = product.outs if product.paired else [product.outs[at] for at in part]
        own = replace(product, linears=[product.linears[at] for at in part], outs=outs)
        launches.append(replace(_multiplying(own, common, places, mode), waits=number == 0))
    return launches


def _multiplying(product: _Product, common: dict[str, object], places: Places, mode: Mode) -> Launch:
    linears, paired, mixture = product.linears, product.paired, product.experts
    types = [linear.matrix.type for linear in linears]
    widths = [
        linear.matrix.rows // (mixture.count if mixture else 1) for linear in linears[: len(product.outs)]
    ]
    given = {"CAP": 0, "LINES_OF_ROW": 1, **common, **product.settings, **formats.declarations(types)}
    given |= {"FORMAT": types[0], "SECOND_FORMAT": types[-1], "PAIRED": paired, "ROWS": mode.rows}
    given["BIASED"] = sum(1 << at for at, linear in enumerate(linears) if linear.bias)
    for at in range(3):  # what is not there gets the name of something that is
        linear = linears[at] if at < len(linears) else None
        given[f"matrix{at}"] = places.of(linear.matrix) if linear else "matrix0"
        given[f"bias{at}"] = places.of(linear.bias) if linear and linear.bias else "matrix0"
        given[f"y{at}"], given[f"OUTPUTS{at}"] = (
            (product.outs[at], widths[at]) if at < len(widths) else ("y0", 0)
        )
    along_x, choices = (1, mode.rows - 1, mode.rows), 1
    if mode.matrices:
        tiles = _GEMM_TILES // (1 + paired)
        rows = mode.rows if sum(widths) >= _MANY_OUTPUTS else min(mode.rows, _NARROW_ROWS)
        threads = max(_GEMM_SUBGROUPS * mode.matrices.subgroup, _GEMM_TILES * formats.TILE)
        given |= on_matrices(mode.matrices, threads) | {"ROWS": rows}
        along_x = (1, rows - 1, rows)
        along_x = (mixture.used, mode.rows * mixture.count, mode.rows) if mixture else along_x
    else:
        # Several rows are bound by reading their inputs, which two tiles share.
        tiles = 2 if not paired and sum(widths) * min(mode.rows, 2) >= _MANY_OUTPUTS else 1
        streams, blocks = 2 if paired else tiles, formats.block_count(linears[0].matrix.columns)
        rounds = -(-blocks * (product.closing or 1) * formats.TILE // THREADS)
        words = streams * max(formats.FORMATS[type].low // 4 or 1 for type in types)
        given |= {"STREAMS": streams, "DEPTH": max(min(_BLOCKS_AT_ONCE // words, rounds), 1)}
        given["QUANTISED"] = any(type not in FLOAT_TYPES for type in types)
        choices = mixture.used if mixture and not product.closing else 1
    tasks = sum(-(-width // (tiles * formats.TILE)) for width in widths)
    shader = "gemm" if mode.matrices else "gemv"
    return Launch(shader, given | {"TASK_TILES": tiles}, tasks, choices, product.rows, along_x)
