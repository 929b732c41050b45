"""The ways in which people name a model on the Hugging Face Hub."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from kilnlm_exporter.gguf.file import shard_names
from kilnlm_runtime.errors import ModelFileError, UsageError

_PREFIX = r"hf://|(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/"
_REVISION = r"refs/(?:pr|convert)/[^/:]+|[^/:]+"
_ADDRESS = re.compile(
    rf"""(?P<repository>\w[\w.-]*/\w[\w.-]*)
    (?::(?P<tag>[\w.-]+))?
    (?:(?:@|/(?:tree|blob|resolve)/)(?P<revision>{_REVISION}))?
    (?::(?P<late_tag>[\w.-]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE,
)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_DRAFTER = r"(mtp|eagle-?3|dflash|dspark|draft(er)?)"
_COMPANION = re.compile(
    rf"mmproj|(^|/)(imatrix|(no-)?ple-|{_DRAFTER}[._-])[^/]*$|\.imatrix\.gguf$", re.IGNORECASE
)
# Elsewhere in a name, the word may also mean a whole model that has such a head.
_MAYBE_DRAFTER = re.compile(rf"(^|[/._-]){_DRAFTER}[/._-]", re.IGNORECASE)


class Address(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""  # of a GGUF file, or of a folder of them
    tag: str | None = None  # such as Q4_K_M

    @property
    def names_file(self) -> bool:
        return self.path.lower().endswith(".gguf")


def parse_address(model: str | Path) -> Address | None:
    """None for a local path, which comes before a name of the same spelling."""
    if isinstance(model, Path) or os.path.lexists(model):
        return None
    text, endpoint = model.strip(), os.environ.get("HF_ENDPOINT", "").rstrip("/")
    prefix = re.match(rf"{_PREFIX}|{re.escape(endpoint)}/" if endpoint else _PREFIX, text)
    if prefix and prefix[0] != "hf://":
        link = urlsplit(text[prefix.end() :])
        text = "/".join([link.path.rstrip("/"), *parse_qs(link.query).get("show_file_info", [])[:1]])
    elif prefix:
        text = text[prefix.end() :]
    elif re.match("https?://", text):
        raise UsageError(f"{model} is not a link to Hugging Face. Download the file, and give its path.")
    if prefix and text.startswith("models/") and text.count("/") > 1:
        text = text.removeprefix("models/")
    address = _address(text)
    if prefix and (address is None or text.startswith(("datasets/", "spaces/"))):
        raise UsageError(
            f"{model} names neither a model nor a GGUF file. "
            "Write it as owner/repo, owner/repo:Q4_K_M or hf://owner/repo/file.gguf."
        )
    # Without a prefix, a longer name is more likely a mistyped path.
    if (
        not prefix
        and address
        and address.path
        and (not address.names_file or os.path.lexists(text.split("/")[0]))
    ):
        return None
    return address


def _address(text: str) -> Address | None:
    if not (match := _ADDRESS.fullmatch(text)) or match["repository"].lower().endswith(".gguf"):
        return None
    path, tag = unquote(match["path"] or "").strip("/"), match["tag"] or match["late_tag"]
    if tag and tag.lower().endswith(".gguf"):
        path, tag = tag, None
    if ".." in path.split("/") or PurePosixPath(path).suffix in (".bin", ".safetensors", ".json", ".md"):
        return None
    revision = match["revision"] and unquote(match["revision"])
    return Address(match["repository"], revision, path, None if tag == "latest" else tag)


def choose_gguf(address: Address, files: list[str]) -> str:
    """The first shard of the file that the address's tag names, or of the usual choice."""
    models = sorted(
        {
            shard_names(name)[0]
            for name in files
            if name.lower().endswith(".gguf") and name.startswith(address.path and f"{address.path}/")
            if not _COMPANION.search(name)
        }
    )
    if not models:
        raise ModelFileError(
            f"{address.repository} holds no GGUF model{f' in {address.path}' if address.path else ''}. "
            "Name a repository with GGUF files, or a safetensors checkpoint as owner/repo alone."
        )
    plain = [name for name in models if not _MAYBE_DRAFTER.search(name.removeprefix(address.path))] or models
    if len(plain) == 1 and not address.tag:
        return plain[0]
    tags = [address.tag] if address.tag else _DEFAULT_TAGS
    found = next(filter(None, (_tagged(plain, tag) for tag in tags)), [])
    if len(found) == 1:
        return found[0]
    problem = "several files that fit" if found else f"no {address.tag or ' or '.join(_DEFAULT_TAGS)} file"
    raise ModelFileError(
        f"{address.repository} has {problem}. Name one as hf://{address.repository}/FILE, "
        f"from: {', '.join((found or models)[:40])}."
    )


def choose_projector(model: str, files: list[str]) -> str | None:
    """The nearest `mmproj` file to `model`: in Q8_0 for a quantised model, and else in floats."""
    folder = model.rpartition("/")[0]
    found = sorted(name for name in files if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    found = [name for name in found if name.rpartition("/")[0] == folder] or found
    floats = ("F16", "BF16", "F32")
    tags = (*floats, "Q8_0") if any(_tagged([model], tag) for tag in floats) else ("Q8_0", *floats)
    found = next(filter(None, (_tagged(found, tag) for tag in tags)), found)
    return found[0] if found else None


def _tagged(models: list[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, F16 is not BF16, and a plain Q4_K_M comes before UD-Q4_K_M."""
    ending = re.compile(rf"(^|[/._-]){re.escape(tag)}(?!_[A-Z0-9]{{1,3}}[._-])[/._-]", re.IGNORECASE)
    found = [name for name in models if ending.search(name)]
    return [name for name in found if f"ud-{tag}".lower() not in name.lower()] or found
