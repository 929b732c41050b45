"""Measures how soon a model that was unloaded answers, against llama-server's time to start and answer.

    python -m scripts.bench.reload BUNDLE GGUF

Both get the same threads and question. They alternate, with their files in the system's cache.
"""

import argparse
import socket
import subprocess
import time
from contextlib import suppress
from typing import Any

import httpx

from kilnlm_runtime.devices import host
from scripts.bench.serving import compare, server

QUESTION = {
    "messages": [{"role": "user", "content": "Name three rivers."}],
    "temperature": 0,
    "ignore_eos": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("gguf")
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--tokens", type=int, default=1, help="of the answer")
    parser.add_argument("--rounds", type=int, default=7)
    settings = parser.parse_args()

    with server(settings) as address, httpx.Client(trust_env=False, timeout=120) as http:

        def ask(address: str, **fields: Any) -> None:
            body = QUESTION | {"max_tokens": settings.tokens} | fields
            http.post(f"http://{address}/v1/chat/completions", json=body).raise_for_status()

        def ours() -> float:
            http.post(f"http://{address}/api/generate", json={"keep_alive": 0})
            while http.get(f"http://{address}/api/ps").json()["models"]:
                time.sleep(0.01)
            time.sleep(0.2)  # for the memory to be freed
            started = time.perf_counter()
            ask(address)
            return time.perf_counter() - started

        def theirs() -> float:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            command = ["llama-server", "-m", settings.gguf, "-t", str(settings.threads), "--offline"]
            command += ["--host", "127.0.0.1", "--port", str(port)]
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                try:
                    while process.poll() is None:
                        with suppress(httpx.HTTPError):  # it is still starting
                            ask(f"127.0.0.1:{port}")
                            return time.perf_counter() - started
                        time.sleep(0.01)
                finally:
                    process.kill()
            raise SystemExit(f"This failed: {' '.join(command)}")

        compare("To load and answer, against llama-server", "s", ours, theirs, settings.rounds)


if __name__ == "__main__":
    main()
