"""Generate on a phone, with one call of the module's `generate`."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle.manifest import Module, Plan
from kilnlm_runtime.errors import DeviceError, DeviceMemoryError, NumericalError
from kilnlm_toolchain.android.adb import Phone
from kilnlm_toolchain.android.folder import REMOTE
from kilnlm_toolchain.android.runner import SCRIPT

_PROMPT_FILE = "prompt.bin"  # a long prompt would not fit on a command line
_LOADED = "EXEC @generate"  # the runner says this between loading and the call
_RUNNER_BYTES = 100 << 20  # its code, and the 64 MiB through which IREE 3.11 reads the archive


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, if one came
    load_seconds: float
    prefill_seconds: float  # up to the first token
    decode_seconds: float  # for the rest; noise can make it negative


def needed_memory(plan: Plan, archive_bytes: int, positions: int, threads: int) -> int:
    """The runner holds one copy of the archive: unlike IREE's Python binding, it cannot map one."""
    cache = plan.state.bytes(positions, plan.chunk)
    return archive_bytes + cache + plan.scratch_with(threads) + _RUNNER_BYTES


def check_memory(phone: Phone, needed: int) -> None:
    if (available := phone.available_memory()) is not None and available < needed:
        raise DeviceMemoryError(
            f"The model needs {needed >> 20} MiB of memory, and {phone.serial} has {available >> 20} MiB "
            "available. Close other apps, or use a smaller model or quantisation."
        )


def generate_on(
    phone: Phone, module: Module, prompt: Sequence[int], budget: int, cores: Sequence[int]
) -> Answer:
    """The runner reports no times, so they are those of its lines, in a run of one token and a whole one."""

    def run(budget: int) -> tuple[list[int], float, float]:
        # Left to itself, IREE 3.11 takes one cluster, often the slow one.
        command = (
            f"sh {REMOTE}/{SCRIPT} --task_topology_cpu_ids={','.join(map(str, cores))} "
            f"--module={module.vmfb} --function=generate --input={len(prompt)}xi32=@{_PROMPT_FILE} "
            f"--input={budget} --output_max_element_count={budget}"
        )
        lines = phone.timed_shell(command, "run the model")
        for line, seconds in lines.items():
            if re.fullmatch(r"\d+xi32=-?\d+( -?\d+)*", line) and _LOADED in lines:
                return _tokens_in(line), lines[_LOADED], seconds - lines[_LOADED]
        said = "\n".join(lines)[-400:]
        raise DeviceError(f"The runner gave no tokens: {said!r}. Delete {REMOTE}, and try again.")

    with tempfile.TemporaryDirectory() as temporary:
        np.array(prompt, "<i4").tofile(path := Path(temporary, _PROMPT_FILE))
        phone.push([path], REMOTE)
    tokens, load, prefill = run(1)
    tokens, _, whole = run(budget) if budget > 1 else (tokens, load, prefill)
    return Answer(tokens, load, prefill, whole - prefill)


def _tokens_in(line: str) -> list[int]:
    tokens = [int(word) for word in line.partition("=")[2].split()]
    if min(tokens) < 0:
        raise NumericalError(
            "The model's logits on the phone are not finite: a weight is NaN, or a value overflowed. "
            "Export it with --target cpu too, and run `kilnlm verify`."
        )
    return tokens
