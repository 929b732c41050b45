"""What a step may hold that the CUDA kernels do not compute."""

from collections.abc import Iterator, Sequence

from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.step import AddNorm, Attend, Convolve, Embed, Head, Multiply, Op, Project, Rotation

REMEDY = "Export it for a CPU (--target cpu)."
# Each op that has a kernel, with the fields that the kernel takes to be unset.
_KERNELS: dict[type, tuple[str, ...]] = {
    Embed: (),
    Rotation: (),
    Project: (),
    Attend: ("cap", "sinks", "v_epsilon", "shared"),
    AddNorm: ("scale",),
    Head: ("cap",),
    Multiply: (),
    Convolve: (),
}


def missing_kernels(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(_missing(ops)))


def require_kernels(ops: Sequence[Op]) -> None:
    if missing := missing_kernels(ops):
        raise UnsupportedModelError(
            f"The CUDA backend has no kernel for this model's {', '.join(missing)}. {REMEDY}"
        )


def _missing(ops: Sequence[Op]) -> Iterator[str]:
    for op in ops:
        name = type(op).__name__
        if type(op) not in _KERNELS:
            yield name
        yield from (f"{name}.{field}" for field in _KERNELS.get(type(op), ()) if getattr(op, field))
        if isinstance(op, Project) and op.gate not in (None, "silu", "gelu"):
            yield f"{op.gate} gate"
        if isinstance(op, AddNorm) and (op.residual is None or op.norm.weight.columns != op.x.width):
            yield "norms off the residual stream"
