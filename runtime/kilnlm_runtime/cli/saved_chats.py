"""A conversation in a file: a JSON list of messages."""

import json
from pathlib import Path
from typing import Any

from kilnlm_runtime.bundle.scratch import partial_path
from kilnlm_runtime.chat.conversation import for_template
from kilnlm_runtime.cli.text_input import read_document
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.images.attachments import is_image

_MOST_CHARACTERS = 1 << 28  # its images are in it


def load_chat(path: Path) -> list[dict[str, Any]]:
    text = read_document(path, _MOST_CHARACTERS)
    try:
        if (messages := json.loads(text)) != []:
            for_template(_without_images(messages))
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{path} is not a saved conversation: {error}") from None
    return messages


def save_chat(path: Path, messages: list[dict[str, Any]]) -> None:
    """Replaces only a file that holds a conversation, and only with a whole one."""
    try:
        if path.exists() and not (path.is_file() and _holds_chat(path)):
            raise PromptError(f"{path} exists, and is not a saved conversation. Choose another name.")
        path = path.resolve()
        with partial_path(path.parent) as draft:
            draft.write_text(json.dumps(messages, ensure_ascii=False, indent=2) + "\n", "utf-8")
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
    except OSError as error:
        raise PromptError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _without_images(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_images(item) for key, item in value.items()}
    return (
        [_without_images(item) for item in value if not is_image(item)] if isinstance(value, list) else value
    )


def _holds_chat(path: Path) -> bool:
    try:
        load_chat(path)
    except PromptError:
        return path.stat().st_size == 0
    return True
