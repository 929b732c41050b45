"""Tries grammars in another process first.

llguidance's compiler recurses and allocates without a bound, and cannot be interrupted. A process can be
killed, and takes its memory with it. One is kept waiting, so a trial costs little more than the compiling.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from kilnlm_runtime.errors import UsageError

MAX_SECONDS = 1.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_BYTES = 100 << 20
_HEAVY_SECONDS = 0.1  # after which a process may hold memory that it no longer needs
_STACK = 16 << 20  # four times the most that a trial has

Result = TypeVar("Result")


class TooCostlyError(Exception):
    """Its text is a clause, such as "it nests too deep"."""


class _Process:
    def __init__(self) -> None:
        program = Path(__file__).with_name("trial_process.py")
        self.popen = subprocess.Popen(
            [sys.executable, "-P", program, str(MAX_SECONDS), str(MAX_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._ready = False

    def ask(self, request: bytes) -> tuple[list[str], float]:
        assert self.popen.stdin and self.popen.stdout
        while not self._ready:  # a site's own start-up code may print first
            if not (line := self.popen.stdout.readline()):
                raise UsageError(
                    f"Grammars are checked by {sys.executable}, which could not import llguidance and "
                    "psutil. Set sys.executable to a Python that can."
                )
            self._ready = line.rstrip().endswith(b"ready")
        try:
            self.popen.stdin.write(request)
            self.popen.stdin.flush()
            answer = json.loads(self.popen.stdout.readline())
        except (OSError, ValueError):  # its stack has overflowed
            raise TooCostlyError("its rules or references nest too deep") from None
        if not answer:
            raise TooCostlyError(f"compiling it takes more than {MAX_SECONDS:g} s or {MAX_BYTES >> 20} MB")
        return answer

    def close(self) -> None:
        self.popen.kill()
        with suppress(OSError):
            self.popen.communicate()


_waiting: dict[int, _Process] = {}  # by its parent's id, as a fork must not share one
_at_once, _sizing = threading.Semaphore(4), threading.Lock()


def prepare() -> None:
    """Starts a process, and does not wait for it."""
    if os.getpid() not in _waiting:
        _keep(_Process())


def run(task: Literal["problem", "lark"], texts: list[str]) -> tuple[list[str], float]:
    """What trial_process.py's function of that name gives for each text, and the seconds that they took."""
    with _at_once:
        process = _waiting.pop(os.getpid(), None) or _Process()
        if process.popen.poll() is not None:
            process.close()
            process = _Process()
        seconds = MAX_SECONDS
        try:
            results, seconds = process.ask(json.dumps([task, texts]).encode() + b"\n")
            return results, seconds
        finally:
            if seconds < _HEAVY_SECONDS:
                _keep(process)
            else:
                process.close()
                prepare()


def with_room(work: Callable[[], Result]) -> Result:
    """Runs what has passed its trial on a larger stack than that had, whatever the caller's is."""
    with ThreadPoolExecutor(1) as worker, _sizing:
        usual = threading.stack_size(_STACK)
        try:
            result = worker.submit(work)
        finally:
            threading.stack_size(usual)
    return result.result()


def _keep(process: _Process) -> None:
    if _waiting.setdefault(os.getpid(), process) is not process:
        process.close()


@atexit.register
def _close() -> None:
    if process := _waiting.pop(os.getpid(), None):
        process.close()
