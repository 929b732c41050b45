"""The program that trials.py starts. It answers each line of JSON with one, and imports only llguidance."""

import json
import os
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

_STACK = 1 << 19  # half of the least that a thread of the parent has, so what fits here fits there


def _problem(definition: str) -> str:
    return LLMatcher.validate_grammar(definition, limits=LLParserLimits(verbose_errors=False))


def _lark(grammar: str) -> str:
    """Or a NUL, and why it is neither Lark nor GBNF."""
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises no narrower type
        return f"\0{error}"


def _serve() -> None:
    print(os.getpid(), flush=True)  # on Windows, the parent may only know a launcher's
    for line in sys.stdin:
        (task, texts), started = json.loads(line), time.process_time()
        results = list(map({"problem": _problem, "lark": _lark}[task], texts))
        print(json.dumps([results, time.process_time() - started]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the parent
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
