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
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from kilnlm_runtime.errors import UsageError

MAX_SECONDS = 1.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_BYTES = 100 << 20
_HEAVY_SECONDS = 0.1  # after which a process may hold memory that it no longer needs


class TooCostlyError(Exception):
    """Its text is a clause, such as "it nests too deep"."""


class _Process:
    def __init__(self) -> None:
        self.popen = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("trial_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._pid = 0
        self._cause = "its rules or references nest too deep"  # unless we kill it, its stack has overflowed

    def ask(self, request: bytes) -> tuple[list[str], float]:
        assert self.popen.stdin and self.popen.stdout
        self._pid = self._pid or int(self.popen.stdout.readline() or 0)
        if not self._pid:
            raise UsageError(f"Grammars are checked by {sys.executable}, which failed to import llguidance.")
        done = threading.Event()
        threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        try:
            self.popen.stdin.write(request)
            self.popen.stdin.flush()
            return json.loads(self.popen.stdout.readline())
        except (OSError, ValueError):
            raise TooCostlyError(self._cause) from None
        finally:
            done.set()

    def close(self) -> None:
        self.popen.kill()
        with suppress(OSError):
            self.popen.communicate()

    def _watch(self, done: threading.Event) -> None:
        with suppress(psutil.Error):
            started = None
            while not done.wait(0.01):
                process = psutil.Process(self._pid)
                used = sum(process.cpu_times()[:2])
                started = used if started is None else started
                if used - started > MAX_SECONDS or process.memory_info().rss > MAX_BYTES:
                    self._cause = f"compiling it takes more than {MAX_SECONDS:g} s or {MAX_BYTES >> 20} MB"
                    return process.kill()


_waiting: dict[int, _Process] = {}  # by its parent's id, as a fork must not share one
_at_once = threading.Semaphore(4)


def prepare() -> None:
    """Starts a process, and does not wait for it."""
    if os.getpid() not in _waiting:
        _keep(_Process())


def run(task: Literal["problem", "lark"], texts: list[str]) -> tuple[list[str], float]:
    """What trial_process.py's function of that name gives for each text, and the seconds that they took."""
    with _at_once:
        process = _waiting.pop(os.getpid(), None)
        if not process or process.popen.poll() is not None:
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


def _keep(process: _Process) -> None:
    if _waiting.setdefault(os.getpid(), process) is not process:
        process.close()


@atexit.register
def _close() -> None:
    if process := _waiting.pop(os.getpid(), None):
        process.close()
