"""Where a step's values lie, as shaders take them."""

import msgspec

from kilnlm_runtime.devices.vulkan.contract import MATRICES, Matrices
from kilnlm_toolchain.backends.vulkan.launch import Address, Base, Lines
from kilnlm_toolchain.backends.vulkan.traits import MAX_HEADS, PAGING
from kilnlm_toolchain.backends.vulkan.weights import WeightLayout
from kilnlm_toolchain.ir.step import Activation, Step, outputs
from kilnlm_toolchain.ir.table import activation_bytes, lower, validate
from kilnlm_toolchain.ir.tensors import Weight

TURN = (
    64  # rows that the head, the indexer and split attention take at a time, and whose tokens a call chooses
)
_CONTROL_HEAD_BYTES, _CONTROL_ROW_BYTES = 512, 52  # see common.glsl


class Mode(msgspec.Struct, frozen=True):
    """A way to run the ops. All that are not for prompts give a row the same bits."""

    rows: int  # that a projection's workgroup takes
    prompt: bool = False
    matrices: Matrices | None = None


# In the order that mlir/run.mlir counts on.
MODES = (
    *(Mode(rows) for rows in (1, 4, 8)),
    Mode(8, prompt=True),
    *(Mode(rows, True, matrices) for matrices in MATRICES for rows in (32, 128)),
)


class Places:
    def __init__(self, step: Step, chunk: int) -> None:
        self.step, self.chunk, self.weights = step, chunk, WeightLayout(step)
        self.state = PAGING.state(() if step.encodes else step.ops, step.cache_type)
        self.table = lower(step, self.weights, 1)
        validate(self.table)
        self._places = {
            value: place
            for placed in self.table.ops
            for value, place in zip(outputs(placed.op), placed.writes, strict=True)
        }
        self._areas: dict[str, int] = {}
        self.winners = Address(Base.CONTROL, _CONTROL_HEAD_BYTES + _CONTROL_ROW_BYTES * chunk)
        self.arrivals = Address(Base.CONTROL, self.winners.offset + 4 * chunk)
        self.control_bytes = self.arrivals.offset + 4 * TURN * MAX_HEADS

    def of(self, value: Activation | Weight) -> Lines | Address:
        if isinstance(value, Activation):
            return Lines(self._places[value], activation_bytes(value, 1) // 4)
        return Address(Base.WEIGHTS + self.weights.piece_of[value], self.weights.offsets[value])

    def area(self, name: str, floats: int, each: int = 1, in_all: int = 0) -> Lines:
        """A working area that all ops share, with so many lines for each row, or in all."""
        stride = floats + -floats % 32
        size = -(-4 * stride * in_all // self.chunk) if in_all else 4 * stride * each
        self._areas[name] = max(self._areas.get(name, 0), size + -size % 16)
        return Lines(name, stride)

    def start(self, lines: Lines) -> int:
        """Once every area has its size."""
        if isinstance(lines.place, int):
            return lines.place
        earlier = [*self._areas.values()][: [*self._areas].index(lines.place)]
        return self.table.activation_bytes + sum(earlier)

    @property
    def row_bytes(self) -> int:
        return self.table.activation_bytes + sum(self._areas.values())

    def layer(self, layer: int) -> dict[str, object]:
        """Where a sequence's state has that part."""
        index, before = self.state.locate(layer)
        cache = self.state.caches[index]
        offset = before * (1 if cache.recurrent else self.state.page_positions)
        return {"CACHE": index, "PAGE_UNITS": self.state.page_units(cache), "page_offset": offset}

    def fields(self, value: object, name: str = "") -> dict[str, object]:
        """An op's fields as operands and settings. Those of a part start with its name, and `out` is `y`."""
        setting = name.upper()
        match value:
            case Activation():
                return {name: self.of(value), f"{setting}_WIDTH": value.width}
            case Weight(rows=rows, columns=columns, type=type):
                shape = {"ROWS": rows, "COLUMNS": columns, "TYPE": type}
                return {name: self.of(value)} | {f"{setting}_{key}": size for key, size in shape.items()}
            case tuple():
                return {
                    k: v for at, part in enumerate(value) for k, v in self.fields(part, f"{name}{at}").items()
                }
            case msgspec.Struct():
                found: dict[str, object] = {
                    f"HAS_{setting}" if name else f"OP_{value.__class__.__name__.upper()}": 1
                }
                for key, part in msgspec.structs.asdict(value).items():
                    if key != "layer" and part is not None and not (key == "out" and part.id < 0):
                        found |= self.fields(part, f"{name}_{key}" if name else "y" if key == "out" else key)
                return found
            case str():
                return {setting: value, f"{setting}_{value.upper()}": 1}
        return {setting: value}
