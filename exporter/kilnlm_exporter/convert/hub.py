"""Downloads from the Hugging Face Hub, into its own cache."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from kilnlm_exporter.convert.hub_names import Address, choose_gguf, choose_projector, parse_address
from kilnlm_exporter.gguf.file import shard_names
from kilnlm_runtime.errors import ModelFileError


def repository_name(model: str | Path) -> Address | None:
    """The repository, if `model` names a whole one."""
    address = parse_address(model)
    return address if address and not address.path and not address.tag else None


def model_name(model: str | Path) -> str:
    address = parse_address(model)
    return address.repository.partition("/")[2] if address else Path(model).resolve().name


def list_files(address: Address) -> list[str]:
    """The repository's files or, if the Hub cannot be asked, those that were downloaded before."""
    from huggingface_hub import model_info, snapshot_download

    with _explained(address):
        try:
            # Unlike `list_repo_files`, it does not retry for half a minute when there is no network.
            files = model_info(address.repository, revision=address.revision, timeout=30).siblings
            return [file.rfilename for file in files or ()]
        except Exception:
            with suppress(OSError):
                folder = Path(
                    snapshot_download(
                        address.repository,
                        revision=address.revision,
                        local_files_only=True,
                        ignore_patterns="*",
                    )
                )
                names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
                if any(name.endswith((".gguf", ".safetensors")) for name in names):
                    return names
            raise


def download_gguf(address: Address, files: list[str] | None = None) -> Path:
    """Fetch the file that is named or chosen, and the other shards if it is one of several."""
    name = address.path if address.names_file else choose_gguf(address, files or list_files(address))
    with _explained(address._replace(path=name)):
        shards = shard_names(name) or [name]
        return _download(address, shards) / shards[0]


def download_projector(address: Address, model: Path) -> Path | None:
    """The one that the repository has for its file `model`, if it has any."""
    try:
        files = list_files(address)
    except ModelFileError:  # a file that is named can be had without the list
        return None
    own = max((name for name in files if model.as_posix().endswith(f"/{name}")), key=len, default=model.name)
    name = choose_projector(own, files)
    return download_gguf(address._replace(path=name)) if name else None


def download_files(address: Address, patterns: list[str]) -> Path:
    """Fetch the files that match, and return their folder."""
    files = list_files(address)
    if not (names := [name for name in files if any(fnmatchcase(name, each) for each in patterns)]):
        raise ModelFileError(f"{address.repository} has no {patterns[0]}, so it is no model. Check the name.")
    with _explained(address):
        return _download(address, names)


def _download(address: Address, names: list[str]) -> Path:
    """All come from the first one's commit. `snapshot_download` fails on a mirror that lists another."""
    from huggingface_hub import hf_hub_download

    first = Path(hf_hub_download(address.repository, names[0], revision=address.revision))
    folder = first.parents[names[0].count("/")]
    for name in names[1:]:
        hf_hub_download(address.repository, name, revision=folder.name)
    return folder


def downloaded_files(name: str) -> list[Path]:
    """The files of that name in the Hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return [path for path in Path(HF_HUB_CACHE).glob("models--*/snapshots/**/*.gguf") if path.name == name]


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        name = f"hf://{address.repository}/{address.path}" if address.path else address.repository
        raise ModelFileError(
            f"{name} is not a local path, and Hugging Face cannot supply it: {_cause(address, error)}"
        ) from error


def _cause(address: Address, error: BaseException) -> str:
    from huggingface_hub import errors

    # When nothing is cached, the client says only that, and keeps the reason as the cause.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on its web page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the repository was not found. Check the name. A private one needs `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the revision {address.revision} was not found. Give a branch, a tag or a commit that exists."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on, and it is not in the cache. Unset HF_HUB_OFFLINE."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.EDQUOT):
        return f"its cache cannot be written ({detail}). Set HF_HOME to a folder with room."
    if status == 404:
        return (
            f"it was not found (404). Check the name, or choose by type, as in {address.repository}:Q4_K_M."
        )
    if status in (401, 403):
        return f"access was refused ({status}). Check your token with `hf auth whoami`, and any proxy."
    if status:
        return f"the Hub answered {status} ({detail}). Try again later."
    return f"the Hub cannot be reached ({detail}). Check the network, and HF_ENDPOINT if it is set."
