"""Writes an answer as the Responses API's items, whole or as events."""

import time
import uuid
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.results import Part
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import StreamedReply, event
from kilnlm_runtime.server.protocol.response_tools import Offer, custom_input
from kilnlm_runtime.server.worker import Progress

# For the part with which an item begins: its id's prefix, and what its events call the text that grows.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


@dataclass
class _Item:
    first: Part
    call: Json  # how the client names the tool, if this is a call
    pieces: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def __post_init__(self) -> None:
        prefix, self.growing = _NAMES[self.first.kind]
        self.id, self.is_call = f"{prefix}_{uuid.uuid4().hex}", self.first.kind == "call"
        self.is_custom = self.call.get("type") == "custom_tool_call"
        if self.is_custom:
            self.growing = "custom_tool_call_input"

    def arguments(self) -> Json:
        text = "".join(self.pieces)
        return {"input": custom_input(text)} if self.is_custom else {"arguments": text}

    def content(self) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.first.kind == "text" else {}
        return {"type": self.growing, "text": "".join(self.pieces), **extras}

    def json(self) -> Json:
        head, content = {"id": self.id, "status": self.status}, [self.content()] if self.pieces else []
        if self.is_call:
            return head | self.call | {"call_id": self.first.id} | self.arguments()
        if self.first.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}


class ResponseReply(StreamedReply):
    def __init__(self, model: Model, job: Job, offer: Offer, streaming: bool, repeated: Json) -> None:
        """`repeated` are the request's fields that a response repeats."""
        super().__init__(model, [job])
        self.streaming, self.stored, self._job, self._offer = streaming, repeated["store"], job, offer
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        sampling = {"temperature": job.options.temperature, "top_p": job.options.top_p}
        self._head = head | repeated | sampling | {"model": self._name, "error": None}
        self._items: list[_Item] = []
        self._numbers = count()

    def whole(self) -> Json:
        if not self.streaming:
            self.events(Progress(0, self._job.take_parts(), [], True))
        return self._finished()

    def opening(self) -> bytes:
        begun = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=begun) + self._event("in_progress", response=begun)

    def events(self, news: Progress) -> bytes:
        events = b""
        for part in news.parts:
            goes_on = part.kind == "arguments" or (
                self._items and self._items[-1].first.kind == part.kind != "call"
            )
            if not goes_on:
                events += self._end_item("completed") + self._begin_item(part)
            if part.kind != "call":
                self._items[-1].pieces.append(part.text)
                if not self._items[-1].is_custom:  # its text is inside JSON, and comes at the end
                    events += self._text_event("delta", delta=part.text)
        if news.done and self._job.finish_reason:
            events += self._end_item("incomplete" if self._job.finish_reason == "length" else "completed")
        return events

    def closing(self) -> bytes:
        response = self._finished()
        return self._event(response["status"], response=response)

    def _finished(self) -> Json:
        tally, cut = self.tally(), self._job.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [item.json() for item in self._items],
            "usage": {
                "input_tokens": tally.prompt_tokens,
                "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": tally.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._job.reasoning_tokens},
                "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            },
        }

    def _begin_item(self, part: Part) -> bytes:
        self._items.append(item := _Item(part, self._offer.call(part.text) if part.kind == "call" else {}))
        added = self._event("output_item.added", output_index=len(self._items) - 1, item=item.json())
        return added if item.is_call else added + self._item_event("content_part.added", part=item.content())

    def _end_item(self, status: str) -> bytes:
        if not self._items:
            return b""
        item = self._items[-1]
        item.status, text = status, "".join(item.pieces)
        if item.is_call:
            events = self._text_event("delta", delta=custom_input(text)) if item.is_custom else b""
            events += self._text_event("done", **item.arguments(), name=item.call["name"])
        else:
            events = self._text_event("done", text=text) + self._item_event(
                "content_part.done", part=item.content()
            )
        return events + self._event("output_item.done", output_index=len(self._items) - 1, item=item.json())

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        item = self._items[-1]
        extras: Json = {"logprobs": []} if item.first.kind == "text" else {}
        return self._item_event(f"{item.growing}.{stage}", **fields, **extras)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        item = self._items[-1]
        place = {} if item.is_call else {"content_index": 0}
        return self._event(name, item_id=item.id, output_index=len(self._items) - 1, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        content = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n".encode() + event(content)
