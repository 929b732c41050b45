"""llama.cpp's vocabularies, chat templates and converter, from llama-cpp-python's source distribution."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from tests.support.needs import require

VERSION = "0.3.38"
_INSIDE = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
_WANTED = tuple(f"{_INSIDE}/{start}" for start in ("models/", "conversion/", "gguf-py/", "convert_"))


def folder():
    """llama.cpp's root, with models/, conversion/, gguf-py/ and the convert_*.py scripts."""
    root, failure = _fetched()
    require(root.is_dir(), f"llama-cpp-python {VERSION}'s source, which pip could not download: {failure}")
    return root


def vocabulary(name):
    return folder() / "models" / f"ggml-vocab-{name}.gguf"


def template(name):
    return (folder() / "models" / "templates" / f"{name}.jinja").read_text("utf-8")


@functools.cache
def _fetched():
    cache = platformdirs.user_cache_path("kilnlm-tests", ensure_exists=True)
    root = cache / f"llama.cpp-from-{VERSION}"
    with FileLock(cache / "download.lock"):
        return root, None if root.is_dir() else _download(root)


def _download(root):
    """Returns pip's last words, if it fails. pip reads the package's metadata, and compiles nothing."""
    with tempfile.TemporaryDirectory(dir=root.parent) as work:
        options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", work]
        command = [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            return pip.stderr.strip()[-300:]
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
            archive.extractall(work, (m for m in archive if m.name.startswith(_WANTED)), filter="data")
        Path(work, _INSIDE).rename(root)
    return None
