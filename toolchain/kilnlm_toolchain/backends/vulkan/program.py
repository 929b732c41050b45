"""The table of a module's launches, from which mlir/record.mlir records command buffers."""

import struct
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from kilnlm_runtime.bundle import abi, state
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.backends.vulkan import lowering
from kilnlm_toolchain.backends.vulkan.launch import Address, Base, Launch, Lines
from kilnlm_toolchain.backends.vulkan.places import MODES, Places
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.paging import details_bytes, scratch_start
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.module.entry_points import Output

CHUNK = 512  # the most rows in one call, unless redecode needs more
ENCODER_CHUNK = 16384  # unless one text may have more
DIRECT_ROWS = 16  # up to so many, the kernels for answers are the faster
PUSHED = 12  # of 64 bits. With IREE's own, they fill the 128 bytes that every device takes.
ENTRY = struct.Struct(f"<12i{PUSHED}Q{PUSHED}B4x")


class Call(IntEnum):
    """The words through which the host and the shaders speak."""

    SERIAL, OUTPUT, COUNT, SKIP, WANTED, STEPS, VOCABULARY = range(7)  # an encoder's steps are its texts
    RECORD_WORDS, MASK_WORDS, WORDS, OUT_WORDS, STATE_UNITS, ROW_BYTES, ARITHMETIC, DONE, TAKEN = range(7, 16)


class Stage(IntEnum):
    """Launches of no op. An op's stage is twice its number, and one more after the host's answer."""

    NONE, BEGIN, END, RESIDUAL, HIDDEN = range(-5, 0)


class Entry(NamedTuple):
    stage: int
    modes: int  # a bit for each that runs it
    launch: Launch


class Program:
    def __init__(self, spec: ModuleSpec) -> None:
        self.spec, step = spec, spec.step
        rows = max(min(CHUNK, step.context), spec.seq if "redecode" in spec.graphs else 1)
        rows = max(ENCODER_CHUNK, step.context) if step.encodes else rows
        self.chunk = rows + -rows % 128
        self.places = places = Places(step, self.chunk)
        self.details_at = 0 if step.encodes else scratch_start(places.state, step.context)
        self.scratch_at = 0 if step.encodes else self.details_at + details_bytes(step)
        turning = {"call": Address(Base.CALL), "winners": places.winners, "CONTROL_ACCESS": "coherent"}
        begin, end = (Launch(name, turning, along_x=(0, 1, 1)) for name in ("begin", "end"))
        if step.encodes:
            others = {Stage.HIDDEN: lowering.report(ir.outputs(step.ops[-1])[0], None, places)}
        else:
            others = {Stage.END: end, Stage.RESIDUAL: lowering.report(step.residual, None, places)}
            others[Stage.HIDDEN] = lowering.report(step.head.x, step.head.norm, places)
        self.entries = [Entry(Stage.BEGIN, -1, begin), *self._ops()]
        self.entries += [Entry(stage, -1, launch) for stage, launch in others.items()]
        self._variants = [entry.launch.variant() for entry in self.entries]
        self.variants = [Launch("locate", {}).variant(), *dict.fromkeys(self._variants)]

    def _ops(self) -> list[Entry]:
        step, entries, pooled = self.spec.step, [], False
        for number, placed in enumerate(self.places.table.ops):
            op, drafts = placed.op, number >= len(step.ops)
            pooled |= isinstance(op, ir.Pool)
            tail = {"IN_TAIL": 1} if pooled or isinstance(op, ir.Head) else {}
            ways: list[tuple[list[Launch], int]] = []
            for bit, mode in enumerate(MODES):
                if (mode.prompt or not step.encodes) and not (mode.prompt and drafts):
                    own = lowering.launches(op, self.places, mode)
                    same = next((way for way in ways if way[0] == own), (own, 0))
                    ways = [way for way in ways if way is not same] + [(own, same[1] | 1 << bit)]
            for launches, modes in ways:
                # The table's waits know nothing of the working areas.
                shares = any(
                    isinstance(x, Lines) and isinstance(x.place, str)
                    for each in launches
                    for x in each.given.values()
                )
                for at, launch in enumerate(launches):
                    waits = launch.waits if at else placed.waits or shares or number in (0, len(step.ops))
                    stage = 2 * number + (at if isinstance(op, ir.LookUp) else 0)
                    entries.append(
                        Entry(stage, modes, replace(launch, given={**launch.given, **tail}, waits=waits))
                    )
        return entries

    def table(self) -> bytes:
        numbers = {variant: number for number, variant in enumerate(self.variants)}
        return b"".join(
            self._packed(entry, numbers[variant])
            for entry, variant in zip(self.entries, self._variants, strict=True)
        )

    def _packed(self, entry: Entry, shader: int) -> bytes:
        launch = entry.launch
        pushed, bases = struct.pack("<QII", 0, launch.rows.start, launch.rows.stop), [Base.CONTROL.value, 0]
        for operand in launch.operands.values():
            if isinstance(operand, Address):
                pushed, bases = pushed + struct.pack("<Q", operand.offset), [*bases, operand.base]
            else:
                pushed += struct.pack(
                    "<I", self.places.start(operand) if isinstance(operand, Lines) else operand
                )
        values = struct.unpack(f"<{PUSHED}Q", pushed.ljust(8 * PUSHED, b"\0"))
        flags = entry.stage, entry.modes, "IN_TAIL" in launch.given, launch.waits, shader
        grid = launch.rows.start, launch.rows.stop, *launch.along_x, launch.y, launch.z
        return ENTRY.pack(*flags, *grid, *values, *bases, *[0] * (PUSHED - len(bases)))

    def settings(self) -> dict[str, object]:
        """Those that every shader gets."""
        step, sequence = self.spec.step, self.places.state
        found: dict[str, object] = {"CHUNK": self.chunk, "FEW_ROWS": FEW_ROWS, "DIRECT_ROWS": DIRECT_ROWS}
        found |= {"PAGE": sequence.page_positions, "REWIND": sequence.rewind}
        found |= {"CALL_LENGTH": len(Call), "FIELDS": len(abi.SamplingField)}
        for module, names in _CONSTANTS.items():
            found |= {name: getattr(module, name) for name in names.split()}
        for prefix, members in _ENUMS.items():
            found |= {prefix + member.name: member.value for member in members}
        found |= {"DETAILS_AT": self.details_at, "GIVEN_WIDTH": step.given_width, "VOCAB": step.vocab}
        found |= {f"CACHE_TYPE_{step.cache_type.upper()}": 1, "CACHES": len(sequence.caches)}
        found |= {"ENCODES": step.encodes, "CONTEXT": step.context, "TOKEN_IDS": step.token_ids}
        found |= {
            "SEGMENTS": step.table_rows("segment"),
            "POOLED_GROUP": step.group,
            "SCRATCH_AT": self.scratch_at,
        }
        found["RECURRENT_CACHE"] = next(
            (at for at, cache in enumerate(sequence.caches) if cache.recurrent), -1
        )
        found["UNITS_OF_PAGES"] = (
            f"{{{', '.join(str(sequence.page_units(c)) for c in sequence.caches) or 0}}}"
        )
        return found


_CONSTANTS = {
    abi: "STOP_TOKENS DRAFT_ROWS NO_TOKEN NOT_FINITE BAD_ROW COLDEST ARITHMETIC_SHIFT",
    state: "UNIT HEADER_BYTES DETAILED_ROWS DETAIL_WORDS GIVEN_ROWS_AT",
    ir: "CLAMPED_SLOPE CLAMPED_LIMIT L2_EPSILON MATCH_FLOOR",
}
_ENUMS = {
    "CALL_": [*Call],
    "OUTPUT_": [*Output],
    "FIELD_": [*abi.SamplingField],
    "DETAIL_": [*state.Detail],
    "": [*abi.Arithmetic, *lowering.Phase],
}
