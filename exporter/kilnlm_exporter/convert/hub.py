"""Downloads from the Hugging Face Hub, into its own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kilnlm_exporter.gguf.file import shard_names
from kilnlm_runtime.errors import ModelFileError, UsageError

SCHEME = "hf://"
_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def repository_name(model: str | Path) -> str | None:
    """`owner/name`, if `model` names a whole repository. A local path of the same spelling comes first."""
    if isinstance(model, Path) or Path(model).exists() or model.lower().endswith(".gguf"):
        return None
    match = re.fullmatch(rf"(?:{SCHEME})?({_REPOSITORY})/?", model)
    return match[1] if match else None


def download_gguf(address: str) -> Path:
    """Fetch `hf://owner/repo/file.gguf`, and the other shards if it is one of several."""
    match = re.fullmatch(rf"{SCHEME}({_REPOSITORY})/(.+\.gguf)", address)
    if not match or ".." in match[2].split("/"):
        raise UsageError(f"{address} does not name a GGUF file. Write it as {SCHEME}owner/repo/file.gguf.")
    from huggingface_hub import hf_hub_download

    with _explained(address):
        paths = [Path(hf_hub_download(match[1], name)) for name in shard_names(match[2]) or [match[2]]]
    return paths[0]


def download_files(repository: str, patterns: list[str]) -> Path:
    """Fetch the files that match, and return their folder."""
    from huggingface_hub import snapshot_download

    with _explained(repository):
        return Path(snapshot_download(repository, allow_patterns=patterns))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelFileError(
            f"{name} is not a local path, and downloading it from Hugging Face failed: {cause}\n"
            "Check the name and the network. A gated model needs `hf auth login`."
        ) from error
