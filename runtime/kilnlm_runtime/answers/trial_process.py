"""The program that trials.py starts. It answers each line of JSON with one, and imports nothing of ours.

It holds itself to its limits and ends with its input, so it outlives no parent, however that one ends.
"""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

_STACK = 1 << 20  # Windows gives up to 4 MB all the same


def _problem(definition: str) -> str:
    return LLMatcher.validate_grammar(definition, limits=LLParserLimits(verbose_errors=False))


def _lark(grammar: str) -> str:
    """Or a NUL, and why it is neither Lark nor GBNF."""
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises no narrower type
        return f"\0{error}"


def _serve(max_seconds: float, max_bytes: int) -> None:
    worker, process = ThreadPoolExecutor(1), psutil.Process()
    print("ready", flush=True)
    for line in sys.stdin:
        (task, texts), started = json.loads(line), time.process_time()
        results = worker.submit(list, map({"problem": _problem, "lark": _lark}[task], texts))
        while wait([results], 0.01).not_done:
            if time.process_time() - started > max_seconds or process.memory_info().rss > max_bytes:
                print("null", flush=True)
                os._exit(0)
        print(json.dumps([results.result(), time.process_time() - started]), flush=True)


if __name__ == "__main__":
    # A stack that overflows here is no news, so it gets no crash report and no core file.
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(2)  # SEM_NOGPFAULTERRORBOX
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the parent
    threading.stack_size(_STACK)
    try:
        _serve(float(sys.argv[1]), int(sys.argv[2]))
    finally:
        os._exit(0)  # without waiting for the worker
