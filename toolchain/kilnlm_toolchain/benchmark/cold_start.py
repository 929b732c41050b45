"""Load a bundle and generate in a new process, for its time to the first token and its peak memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kilnlm_runtime.errors import DeviceError

SHORT_PROMPT = 8


def cold_start(bundle: Path, target: str, threads: int, prompt: int, tokens: int) -> tuple[float, int]:
    """Seconds from starting Python to a short prompt's first token, and the peak bytes of a whole run."""
    arguments = json.dumps([str(bundle), target, threads, prompt, tokens])
    started = time.monotonic()  # one clock for all processes
    command, peak = [sys.executable, "-m", __name__, arguments], 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        while child.poll() is None:  # sampled, as Linux's own peak includes the parent's from before the exec
            with suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=0.02)
        output, errors = child.communicate()
    if child.returncode:
        reason = errors.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise DeviceError(f"The bundle did not run in a new process: {reason}. Check the free memory.")
    return float(output) - started, peak


def _main(bundle: str, target: str, threads: int, prompt: int, tokens: int) -> None:
    from kilnlm_runtime.model import Model

    model = Model(bundle, target, threads)
    model.generate(model.tokenizer.encode("Once upon a time")[:SHORT_PROMPT], max_tokens=1)
    first_token_at = time.monotonic()
    model.generate([1] * prompt, max_tokens=tokens, ignore_eos=True)
    print(first_token_at, flush=True)
    time.sleep(0.05)  # for a last sample


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
