"""The images of one conversation, on their way through its chat template."""

import hashlib
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from kilnlm_runtime.chat.conversation import Message, is_list
from kilnlm_runtime.chat.marks import SIGNED, SPAN_TOKEN, unsigned
from kilnlm_runtime.errors import ContextFullError, PromptError
from kilnlm_runtime.images.attachments import Attachment, attachment, is_image
from kilnlm_runtime.images.patches import tower_inputs
from kilnlm_runtime.images.settings import ImageSettings
from kilnlm_runtime.images.spans import Span

MAX_IMAGES = 100
MAX_TOTAL_PIXELS = 1 << 29


class Album:
    """In `messages`, a tag stands for each image: digits that no caller can guess, and no filter changes."""

    def __init__(self, messages: Any, settings: ImageSettings | None, model_name: str) -> None:
        self._settings, self._model_name = settings, model_name
        self._secret = f"{secrets.randbits(64):020}"
        self._tag = re.compile(self._secret + r"(\d{3})")
        self._attachments: list[Attachment] = []
        self._layouts: list[tuple[str, list[np.ndarray]]] = []
        self._tiles: list[np.ndarray] = []  # in the prompt's order
        self.messages = list(map(self._tagged, messages)) if is_list(messages) else messages

    def __bool__(self) -> bool:
        return bool(self._attachments)

    def decode(self, limit: int | None, check: Callable[[], None]) -> None:
        """It stops once the images alone are longer than `limit`."""
        assert self._settings
        if not find_spec("PIL"):
            raise PromptError("Reading an image needs Pillow. Install kilnlm's extra `images`.")
        from kilnlm_runtime.images import decoding, layouts

        if sum(decoding.pixel_count(each.data, each.name) for each in self._attachments) > MAX_TOTAL_PIXELS:
            raise PromptError(f"The images have over {MAX_TOTAL_PIXELS:,} pixels in all. Scale them down.")
        rows = 0
        for name, data, low_detail in self._attachments:
            check()
            self._layouts.append(layouts.lay_out(decoding.decode(data, name), self._settings, low_detail))
            rows += sum(math.prod(_grid(tile, self._settings)) for tile in self._layouts[-1][1])
            if limit is not None and rows > limit:
                raise ContextFullError

    def parts(self, content: str) -> list[dict[str, str]]:
        """For a template that writes its own mark for an image. The tag follows that."""
        parts = []
        for index, text in enumerate(self._tag.split(content)):
            if index % 2:
                parts += [{"type": "image"}, {"type": "text", "text": self._secret + text}]
            elif text:
                parts.append({"type": "text", "text": text})
        return parts

    def laid_out(self, rendered: str) -> str:
        """Each image's layout takes the place of its tag, and of the template's mark for it."""
        before, *rest = self._tag.split(rendered)
        numbers, text = list(map(int, rest[::2])), ""
        if lost := set(range(len(self._layouts))) - set(numbers):
            raise PromptError(
                f"The chat template drops {self._attachments[min(lost)].name.lower()}. "
                "Put it in a user's message, or supply another template."
            )
        for number, after in zip(numbers, rest[1::2], strict=True):
            layout, tiles = self._layouts[number]
            text += _in_place_of_marks(before, layout)
            self._tiles += tiles
            before = after
        return text + before

    def placed(self, tokens: list[int]) -> tuple[list[int], tuple[Span, ...]]:
        """The prompt with the rows of each span in place of its `SPAN_TOKEN`."""
        assert self._settings
        prompt: list[int] = []
        spans: list[Span] = []
        for token in tokens:
            if token == SPAN_TOKEN:
                span = span_of(self._tiles[len(spans)], self._settings)
                spans.append(span._replace(start=len(prompt), shift=spans[-1].shift_after if spans else 0))
                prompt += [self._settings.placeholder] * span.rows
            else:
                prompt.append(token)
        return prompt, tuple(spans)

    def _tagged(self, message: Message) -> Message:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not is_list(content) or not any(map(is_image, content)):
            return message
        return {**message, "content": [self._take(part) if is_image(part) else part for part in content]}

    def _take(self, part: Mapping[str, Any]) -> dict[str, str]:
        if self._settings is None:
            raise text_only(self._model_name)
        if (number := len(self._attachments)) == MAX_IMAGES:
            raise PromptError(f"The conversation has more than {MAX_IMAGES} images. Leave some out.")
        self._attachments.append(attachment(part, f"Image {number + 1}"))
        return {"type": "text", "text": f"{self._secret}{number:03}"}


def span_of(tile: np.ndarray, settings: ImageSettings) -> Span:
    """At the start of a prompt."""
    lines, columns = _grid(tile, settings)
    digest = hashlib.sha256(repr(tile.shape).encode() + tile.tobytes()).digest()
    rows, inputs = lines * columns, partial(tower_inputs, tile, settings)
    on_grid = settings.kind == "qwen3vl_merger"
    return Span(0, rows, digest, rows * settings.merge**2, inputs, settings.sees_ahead, columns * on_grid)


def text_only(model_name: str) -> PromptError:
    return PromptError(
        f"A message has an image, and {model_name} reads only text. Leave the image out, or, if the model "
        "has a projector, export or pull it with --mmproj FILE."
    )


def _grid(tile: np.ndarray, settings: ImageSettings) -> list[int]:
    return [extent // (settings.patch * settings.merge) for extent in tile.shape[:2]]


def _in_place_of_marks(text: str, layout: str) -> str:
    """Where the template's marks for an image end the text, but for white space, and else after it."""
    body = text.rstrip()
    pieces: Sequence[str] = re.split(f"({SIGNED})", body)
    while len(pieces) > 1 and not pieces[-1] and re.search("image|vision", unsigned(pieces[-2])):
        pieces = pieces[:-2]
    kept = "".join(pieces)
    return text + layout if kept == body else kept + layout + text[len(body) :]
