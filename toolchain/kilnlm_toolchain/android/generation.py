"""Generate on a phone, with one call of the module's `generate`."""

import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.errors import DeviceError, NumericalError
from kilnlm_runtime.manifest import Module
from kilnlm_toolchain.android.adb import Phone
from kilnlm_toolchain.android.folder import REMOTE
from kilnlm_toolchain.android.runner import SCRIPT

_PROMPT_FILE = "prompt.bin"  # a long prompt would not fit on a command line


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, if one came
    first_token_seconds: float  # from the start of the runner, so with loading
    decode_rate: float | None  # None if the answer was too short to time


def generate_on(
    phone: Phone, module: Module, prompt: Sequence[int], budget: int, threads: int | None
) -> Answer:
    """The runner reports no times, so the rate comes from the difference to a run of one token."""

    def run(prompt_input: str, budget: int) -> tuple[list[int], float]:
        options = f"--task_topology_group_count={threads} " if threads else ""
        command = (
            f"sh {REMOTE}/{SCRIPT} {options}--module={module.vmfb} --function=generate "
            f"--input={prompt_input} --input={budget} --output_max_element_count={budget}"
        )
        started = time.perf_counter()
        output = phone.shell(command, "run the model")
        return _tokens_in(output), time.perf_counter() - started

    with tempfile.TemporaryDirectory() as temporary:
        np.array(prompt, "<i4").tofile(path := Path(temporary, _PROMPT_FILE))
        phone.push([path], REMOTE)
    whole_prompt = f"{len(prompt)}xi32=@{_PROMPT_FILE}"
    run(f"1xi32={prompt[0]}", 1)  # so that both timed runs find the archive in memory
    _, first = run(whole_prompt, 1)
    tokens, whole = run(whole_prompt, budget)
    timed = len(tokens) > 1 and whole > first
    return Answer(tokens, first, (len(tokens) - 1) / (whole - first) if timed else None)


def _tokens_in(output: str) -> list[int]:
    found = re.search(r"^\d+xi32=(-?\d+(?: -?\d+)*)\s*$", output, re.MULTILINE)
    if not found:
        raise DeviceError(f"The runner gave no tokens: {output[-400:]!r}. Delete {REMOTE}, and try again.")
    tokens = [int(word) for word in found[1].split()]
    if min(tokens) < 0:
        raise NumericalError(
            "The model's logits on the phone are not finite: a weight is NaN, or a value overflowed. "
            "Export it with --target cpu too, and run `kilnlm verify`."
        )
    return tokens
