"""Load a bundle and generate in a new process, for its time to the first token and its peak memory."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from kilnlm_runtime.errors import DeviceError

SHORT_PROMPT = 8


def cold_start(bundle: Path, target: str, threads: int, prompt: int, tokens: int) -> tuple[float, int]:
    """Seconds from starting Python to a short prompt's first token, and the peak bytes of a whole run."""
    arguments = json.dumps([str(bundle), target, threads, prompt, tokens])
    started = time.monotonic()  # one clock for all processes
    result = subprocess.run([sys.executable, "-m", __name__, arguments], capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise DeviceError(f"The bundle did not run in a new process: {reason}. Check the free memory.")
    first_token_at, peak = json.loads(result.stdout)
    return first_token_at - started, peak


def _main(bundle: str, target: str, threads: int, prompt: int, tokens: int) -> None:
    from kilnlm_runtime.model import Model

    model = Model(bundle, target, threads)
    model.generate(model.tokenizer.encode("Once upon a time")[:SHORT_PROMPT], max_tokens=1)
    first_token_at = time.monotonic()
    model.generate([1] * prompt, max_tokens=tokens, ignore_eos=True)
    # Not getrusage, whose peak includes the parent's from before the exec.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([first_token_at, int(kibibytes) << 10]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
