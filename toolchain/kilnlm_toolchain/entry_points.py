"""The public functions of `kilnlm_runtime.abi`, written once over a backend's private ones.

A backend defines `@run_NAME`, with NAME's signature, for each step function that it offers and for
`new_state`. For `redecode` it defines the stateless `@run_redecode(tensor<3xSEQxi32>) -> tensor<SEQxi32>`.
"""

from collections.abc import Iterable
from pathlib import Path
from string import Template

from kilnlm_runtime import abi
from kilnlm_toolchain.backend import ModuleSpec

ROWS = "tensor<3x?xi32>"
STATE = "tensor<?xi8>"
STOP = f"tensor<{abi.STOP_TOKENS}xi32>"
STEP_FUNCTIONS = ("prefill", "logits", "decode", "residual", "profile")
_TEMPLATES = Path(__file__).with_name("mlir")


def signature(name: str, spec: ModuleSpec) -> tuple[dict[str, str], list[str]]:
    """The named arguments and the results of a function that makes a state, or takes a step."""
    if name in ("new_state", "new_lean_state"):
        return {"slots": "i32"}, [STATE]
    arguments, results = {
        "prefill": ({}, ["tensor<1xi32>"]),
        "logits": ({"skip": "i32"}, [f"tensor<?x{spec.step.vocab}xf32>"]),
        "decode": ({"steps": "i32", "stop": STOP}, ["tensor<?x?xi32>", "tensor<1xi32>"]),
        "sample": (
            {"steps": "i32", "stop": STOP, "records": "tensor<?x?xi32>"},
            ["tensor<?x?xi32>", "tensor<1xi32>"],
        ),
        "residual": ({"ops": "i32"}, [f"tensor<?x{spec.step.width}xf32>"]),
        "profile": ({}, [f"tensor<{len(spec.step.ops)}xi64>"]),
    }[name]
    return {"rows": ROWS, **arguments, "state": STATE}, [*results, STATE]


def public_functions(
    spec: ModuleSpec, chunk: int, steps: Iterable[str] = STEP_FUNCTIONS
) -> tuple[str, tuple[str, ...]]:
    """The MLIR of the spec's entry points, and their names. `chunk` is the most rows in one call."""
    functions = {}
    if "redecode" in spec.graphs:
        functions["redecode"] = _template("redecode", seq=spec.seq, positions=_counting(spec.seq))
    if "kv" in spec.graphs:
        functions |= {name: _forwarder(name, spec) for name in ("new_state", *steps)}
        functions["generate"] = _template(
            "generate",
            context=spec.step.context,
            chunk=chunk,
            positions=_counting(spec.step.context),
            scope=abi.PARAMETER_SCOPE,
            end_tokens=abi.END_TOKENS_PARAMETER,
            stop=STOP,
        )
    return "\n".join(functions.values()), tuple(functions)


def _template(name: str, **values: object) -> str:
    return Template((_TEMPLATES / f"{name}.mlir").read_text()).substitute(values)


def _counting(length: int) -> str:
    return '"0x' + b"".join(i.to_bytes(4, "little") for i in range(length)).hex() + '"'


def _forwarder(name: str, spec: ModuleSpec) -> str:
    arguments, results = signature(name, spec)
    declared = ", ".join(f"%{argument}: {type}" for argument, type in arguments.items())
    passed = ", ".join(f"%{argument}" for argument in arguments)
    returned = ", ".join(f"%result{index}" for index in range(len(results)))
    types = ", ".join(results)
    return (
        f"util.func public @{name}({declared}) -> ({types}) {{\n"
        f"  {returned} = util.call @run_{name}({passed}) : ({', '.join(arguments.values())}) -> ({types})\n"
        f"  util.return {returned} : {types}\n"
        "}\n"
    )
