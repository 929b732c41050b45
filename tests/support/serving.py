"""A real `kilnlm serve` process on loopback."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time

import httpx
import openai
import psutil

# A tiny model ends any answer in milliseconds. This holds each step back, so that a test can act meanwhile.
# It also takes 30 s to tokenize a text that starts with SLOW.
_SLOWED = """
import time, kilnlm.cli
from kilnlm_runtime.engine.batcher import Batcher
step = Batcher.step
Batcher.step = lambda self: (time.sleep(0.1), step(self, 0))
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
encode = Tokenizer.encode
def slow_encode(self, text, *arguments, check=lambda: None, **options):
    for _ in range(3000 * text.startswith("SLOW")):
        check(), time.sleep(0.01)
    return encode(self, text, *arguments, **options)
Tokenizer.encode = slow_encode
kilnlm.cli.main()
"""


class ServerProcess:
    def __init__(self, process, port, key, log):
        self.process, self.port, self.key, self.log = process, port, key, log
        self.address = address = f"http://127.0.0.1:{port}"
        self.url = f"{address}/v1"
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=address, headers=headers, timeout=30, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=self.url, api_key=key, max_retries=0, timeout=30, http_client=direct
        )

    @functools.cached_property
    def anthropic(self):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.address, api_key=self.key, max_retries=0, timeout=30, http_client=direct
        )

    @functools.cached_property
    def ollama(self):
        import ollama

        headers = {"Authorization": f"Bearer {self.key}"}
        return ollama.Client(self.address, headers=headers, timeout=30, trust_env=False)

    def send(self, body, cut=0):
        """Starts a completion request on a bare socket, less its last `cut` bytes, and returns the socket."""
        data = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
        request = f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(request[: len(request) - cut])
        return connection

    def wait_for_load(self, running, waiting=0):
        deadline = time.monotonic() + 10
        while (health := self.http.get("/health").json()) != {
            "status": "ok",
            "running": running,
            "waiting": waiting,
        }:
            assert time.monotonic() < deadline, health
            time.sleep(0.01)

    def resident_mib(self):
        return psutil.Process(self.process.pid).memory_info().rss / (1 << 20)


@contextlib.contextmanager
def serving(bundle, folder, *options, key=None, slowed=False, script=None):
    """On leaving, checks that SIGTERM ends the server well, and that it logged no traceback or leak."""
    start = ["-c", _SLOWED] if slowed else ["-m", "tests.support.scripted_server" if script else "kilnlm"]
    env = os.environ | (script.write(folder) if script else {})
    options = ["--port", "0", "--threads", "1", *options, *(["--api-key", key] if key else [])]
    models = bundle if isinstance(bundle, list) else [bundle]
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *start, "serve", *models, *options], stderr=file, env=env)
    try:
        deadline = time.monotonic() + 120
        while "/v1\n" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        port = int(log.read_text().partition("http://127.0.0.1:")[2].partition("/")[0])
        server = ServerProcess(process, port, key or "none", log)
        with server.http, server.client:
            yield server
        process.terminate()
        assert process.wait(60) == 0
        assert not re.search("Traceback|leaked", log.read_text()), log.read_text()
    finally:
        process.terminate()  # lets it end any processes of its own
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()
