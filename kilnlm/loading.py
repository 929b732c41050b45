"""Open a tokenizer without its model."""

import os
from pathlib import Path

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.replacement import read_whole
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer


def load_tokenizer(gguf_or_bundle: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a bundle or of a GGUF file, which may hold a vocabulary only."""
    path = Path(gguf_or_bundle)
    if path.is_dir():
        return read_whole(path, lambda: Tokenizer.load(path, Bundle(path).manifest.tokenizer))
    from kilnlm_exporter.gguf.file import GGUFFile
    from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf

    return tokenizer_from_gguf(GGUFFile(path))
