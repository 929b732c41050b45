"""Reads the image files that a user names, as parts of a message."""

import base64
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.images.attachments import image_part

Images = Annotated[
    list[Path] | None, typer.Option("--image", metavar="FILE", help="An image for the message. Repeatable.")
]
_MOST_BYTES = 1 << 27


def read_image(path: Path) -> dict[str, Any]:
    return image_part(base64.b64encode(read_bytes(path)).decode(), mimetypes.guess_type(path)[0] or "")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise PromptError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MOST_BYTES:
        raise PromptError(f"{path} is over {_MOST_BYTES >> 20}MiB. Scale it down.")
    return data


def question(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
