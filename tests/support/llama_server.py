"""Embeddings from llama.cpp's server on loopback. Its `llama-embedding` may exit before it has printed."""

import socket
import subprocess
import time
from contextlib import suppress

import httpx
import numpy as np

from tests.support.needs import require_program


def embeddings(gguf, texts, pooling):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        require_program("llama-server"),
        "-m",
        gguf,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
    ]
    command += ["--embeddings", "--pooling", pooling, "-t", "1", "-c", "512", "-np", "1", "--no-warmup"]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            while not _is_ready(http):
                assert process.poll() is None, command
                time.sleep(0.05)
            reply = http.post("/v1/embeddings", json={"input": texts})
            assert reply.is_success, reply.text
            return np.array([item["embedding"] for item in reply.json()["data"]])
        finally:
            process.kill()


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False
