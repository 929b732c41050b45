"""One dispatch of a shader, and the source that it is compiled from.

Sizes are compiled in, and places are push constants. So the same op of every layer shares its shader.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kilnlm_runtime.devices.vulkan.contract import Matrices

THREADS = 256
ALL_ROWS = 1 << 30
_SHADERS = Path(__file__).with_name("shaders")
_EXTENSIONS = (
    "EXT_buffer_reference",
    "EXT_control_flow_attributes",
    "EXT_integer_dot_product",
    "EXT_shader_explicit_arithmetic_types_int64",
    "KHR_shader_subgroup_shuffle",
)
_MATRIX_EXTENSIONS = (
    "KHR_cooperative_matrix",
    "KHR_memory_scope_semantics",
    "EXT_shader_explicit_arithmetic_types_float16",
)


class Base(IntEnum):
    """The buffers whose addresses the module learns as it loads."""

    NONE = 0
    CONTROL = 1
    CALL = 2
    MAILBOX = 3
    WEIGHTS = 4  # and on, one for each piece


class Address(NamedTuple):
    base: int
    offset: int = 0


class Lines(NamedTuple):
    """Rows of floats, from `place` bytes into the scratch for each row that it has room for."""

    place: int | str  # or the name of a working area
    stride: int


Operand = Address | Lines | int


@dataclass(frozen=True)
class Launch:
    shader: str
    # A lower-case name is an operand, or an alias of one. Any other is a setting. None leaves either out.
    given: Mapping[str, object]
    y: int = 1
    z: int = 1
    rows: range = field(default=range(ALL_ROWS))  # of those of the call
    along_x: tuple[int, int, int] = (1, 0, 1)  # there are `(rows * a + b) // c` workgroups
    waits: bool = True  # for the earlier ones

    @property
    def operands(self) -> dict[str, Operand]:
        """Addresses come first."""
        own = {k: v for k, v in self.given.items() if k.islower() and isinstance(v, Address | Lines | int)}
        return dict(sorted(own.items(), key=lambda item: not isinstance(item[1], Address)))

    def variant(self) -> str:
        """All that its shader's source has besides the module's settings, with a line for where that goes."""
        members, values, settings = (
            [],
            [],
            {"THREADS": THREADS, "IN_TAIL": 0, "UNROLL": "[[unroll]]", **self.given},
        )
        for name, operand in self.operands.items():
            members.append(f"{'Floats' if isinstance(operand, Address) else 'uint'} {name};")
            settings |= {name: None, f"HAS_{name.upper()}": 1}
            if isinstance(operand, Lines):
                values.append(f"Lines {name} = Lines(push.{name}, {operand.stride});")
            else:
                values.append(f"{members[-1][:-1]} = push.{name};")
        extensions = _EXTENSIONS + (_MATRIX_EXTENSIONS if "SUBGROUP" in settings else ())
        lines = [f"#extension GL_{name} : require" for name in extensions]
        lines += [defines(settings | {"OPERANDS": " ".join(members)}), '#include "common.glsl"', *values]
        return "\n".join([*lines, f'#include "{self.shader}.comp"'])


def on_matrices(matrices: Matrices, threads: int) -> dict[str, object]:
    """The settings of a shader that uses them."""
    # Only software has those of 8 by 8, and it takes a minute to compile such a shader unrolled.
    unroll = "[[dont_unroll]]" if matrices.size == 8 else "[[unroll]]"
    return {"SIZE": matrices.size, "SUBGROUP": matrices.subgroup, "THREADS": threads, "UNROLL": unroll}


def defines(settings: Mapping[str, object]) -> str:
    given = ((name, int(x) if isinstance(x, int) else x) for name, x in settings.items() if x is not None)
    return "\n".join(f"#define {name} {value}" for name, value in given)


def source(variant: str, settings: Mapping[str, object]) -> str:
    return f"#version 460\n{defines(settings)}\n{_with_includes(variant)}"


def _with_includes(text: str) -> str:
    return re.sub(r'#include "(.*)"', lambda found: _included(found[1]), text)


@cache
def _included(name: str) -> str:
    return _with_includes((_SHADERS / name).read_text("utf-8"))
