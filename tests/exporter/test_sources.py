"""`hf://` addresses, through the real client and a stand-in for the Hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kilnlm_exporter.convert.hub import repository_name
from kilnlm_exporter.convert.sources import resolve_model
from kilnlm_runtime.errors import UsageError
from tests.support import llama_cpp

OPEN = """
import sys
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.convert.sources import resolve_model
print(len(GGUFFile(resolve_model(sys.argv[1])).tensors))
"""


@pytest.fixture
def open_from_hub(tiny_gguf, tmp_path):
    shards = llama_cpp.split(tiny_gguf, tmp_path / "part", tensors_per_shard=12)
    files = {f"/owner/repo/resolve/main/q8/{shard.name}": shard.read_bytes() for shard in shards}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = files.get(self.path, b"")
            self.send_response(200 if data else 404)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("X-Error-Code", "" if data else "EntryNotFound")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        yield lambda address: subprocess.run(
            [sys.executable, "-c", OPEN, address], env=environment, capture_output=True, text=True
        )
        server.shutdown()


def test_one_shard_brings_the_others(open_from_hub):
    result = open_from_hub("hf://owner/repo/q8/part-00002-of-00002.gguf")
    assert result.stdout == "21\n", result.stderr


def test_a_missing_file_is_explained(open_from_hub):
    result = open_from_hub("hf://owner/repo/absent.gguf")
    assert "ModelFileError: hf://owner/repo/absent.gguf" in result.stderr and "404" in result.stderr


@pytest.mark.parametrize(
    "address", ["hf://owner", "hf://owner/a.gguf", "hf://a/b/c.bin", "hf://a/b/../c.gguf"]
)
def test_a_malformed_address(address):
    with pytest.raises(UsageError, match=r"hf://owner/repo/file\.gguf"):
        resolve_model(address)


def test_a_local_path_comes_before_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repository_name("owner/model") == repository_name("hf://owner/model") == "owner/model"
    assert repository_name("models/absent.gguf") is None
    (tmp_path / "owner/model").mkdir(parents=True)
    assert repository_name("owner/model") is None
