"""Writes an answer as the Responses API's items, whole or as events."""

import time
import uuid
from dataclasses import dataclass
from itertools import count
from typing import Any

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.openai.response_tools import Offer, custom_input
from kilnlm_runtime.server.protocol.replies import Block, BlockReply
from kilnlm_runtime.server.protocol.requests import Served
from kilnlm_runtime.server.protocol.wires import named_event

# For each kind of block: its id's prefix, and what its events call the text that grows.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


@dataclass
class _Item:
    block: Block
    call: Json  # how the client names the tool, if this is a call
    status: str = "in_progress"

    def __post_init__(self) -> None:
        prefix, self.growing = _NAMES[self.block.kind]
        self.id, self.is_call = f"{prefix}_{uuid.uuid4().hex}", self.block.kind == "call"
        self.is_custom = self.call.get("type") == "custom_tool_call"
        if self.is_custom:
            self.growing = "custom_tool_call_input"

    def arguments(self) -> Json:
        text = self.block.text
        return {"input": custom_input(text)} if self.is_custom else {"arguments": text}

    def content(self) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.block.kind == "text" else {}
        return {"type": self.growing, "text": self.block.text, **extras}

    def json(self) -> Json:
        head, content = {"id": self.id, "status": self.status}, [self.content()] if self.block.pieces else []
        if self.is_call:
            return head | self.call | {"call_id": self.block.call_id} | self.arguments()
        if self.block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}


class ResponseReply(BlockReply):
    def __init__(
        self, served: Served, jobs: list[Job], offer: Offer, streaming: bool, repeated: Json
    ) -> None:
        """`repeated` are the request's fields that a response repeats."""
        super().__init__(served, jobs, streaming)
        self.stored, self._offer, options = repeated["store"], offer, self._job.options
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        sampling = {"temperature": options.temperature, "top_p": options.top_p}
        self._head = head | repeated | sampling | {"model": self._name, "error": None}
        self._items: list[_Item] = []
        self._numbers = count()

    def opening(self) -> bytes:
        begun = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=begun) + self._event("in_progress", response=begun)

    def closing(self) -> bytes:
        response = self._whole()
        return self._event(response["status"], response=response)

    def _whole(self) -> Json:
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

    def _begin(self, block: Block) -> bytes:
        self._items.append(item := _Item(block, self._offer.call(block.name) if block.kind == "call" else {}))
        added = self._event("output_item.added", output_index=len(self._items) - 1, item=item.json())
        return added if item.is_call else added + self._item_event("content_part.added", part=item.content())

    def _grow(self, block: Block, text: str) -> bytes:
        """A custom tool's text is inside JSON, and comes at the end."""
        return b"" if self._items[-1].is_custom else self._text_event("delta", delta=text)

    def _end_last(self, block: Block) -> bytes:
        return self._end(block, "incomplete" if self._job.finish_reason == "length" else "completed")

    def _end(self, block: Block, status: str = "completed") -> bytes:
        item, text = self._items[-1], block.text
        item.status = status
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
        extras: Json = {"logprobs": []} if item.block.kind == "text" else {}
        return self._item_event(f"{item.growing}.{stage}", **fields, **extras)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        item = self._items[-1]
        place = {} if item.is_call else {"content_index": 0}
        return self._event(name, item_id=item.id, output_index=len(self._items) - 1, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})
