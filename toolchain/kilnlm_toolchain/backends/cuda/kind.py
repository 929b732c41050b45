"""An op's kernels and their compile-time constants. Ops that are equal in those share their code."""

from dataclasses import dataclass, replace

from kilnlm_toolchain.backends.cuda.settings import Knobs

# A name in capitals is a value. Any other is a type: one that has a name, or a struct of more constants.
Constants = dict[str, "int | float | str | Constants"]


@dataclass(frozen=True)
class Kind:
    stages: tuple[str, ...]  # templates in kernels/; "Stage.Name" takes the constants in the struct Name
    constants: Constants
    tasks: int = 1  # for one row
    knobs: Knobs | None = None
    input_bytes: int = 0  # a GEMM's scratch for its inputs,
    split_bytes: int = 0  # and for one block's sums
    segment_rows: int = 0  # the most that a task of tiled attention takes


NOTHING = Kind(("Nothing",), {})


def in_stages(*kinds: Kind) -> Kind:
    """One kind of several that have a stage each."""
    named = {f"Stage{index}": kind for index, kind in enumerate(kinds)}
    stages = tuple(f"{kind.stages[0]}.{name}" for name, kind in named.items())
    constants: Constants = {name: kind.constants for name, kind in named.items()}
    rows = max(kind.segment_rows for kind in kinds)
    return replace(kinds[0], stages=stages, constants=constants, segment_rows=rows)
