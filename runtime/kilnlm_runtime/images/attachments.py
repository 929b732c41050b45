"""Images as parts of messages, in OpenAI's shape."""

import base64
import binascii
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kilnlm_runtime.errors import PromptError

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Attachment(NamedTuple):
    name: str  # for refusals
    data: bytes
    low_detail: bool


def image_part(encoded: str, media_type: str = "") -> dict[str, Any]:
    """For a file in base64. Its content tells its format, whatever `media_type` says."""
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{encoded}"}}


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def attachment(part: Mapping[str, Any], name: str) -> Attachment:
    given = part.get("image_url")
    fields = given if isinstance(given, Mapping) else {"url": given}
    if not isinstance(url := fields.get("url"), str) or not (header := _DATA_URL.match(url)):
        raise not_data(name)
    encoded = "".join(url[header.end() :].split()).rstrip("=")  # `base64` wraps its lines
    try:
        data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise PromptError(f"{name} is not in base64. Send the file's content, and not its name.") from None
    return Attachment(name, data, fields.get("detail") == "low")


def not_data(name: str) -> PromptError:
    return PromptError(
        f"{name} is not given as data, and no address or path is opened. "
        "Send the file itself, as in data:image/png;base64,iVBOR..."
    )
