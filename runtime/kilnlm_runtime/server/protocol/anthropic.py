"""POST /v1/messages and /v1/messages/count_tokens"""

import re
import uuid
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.generation.options import ChatOptions, Effort
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Block, BlockReply, Ready, Reply
from kilnlm_runtime.server.protocol.requests import (
    Content,
    ContentPart,
    GenerationBody,
    Request,
    ResponseFormat,
    Served,
    content_of,
    text_of,
)
from kilnlm_runtime.server.protocol.wires import named_event

# Claude Code starts its system prompt with this, and changes it in every request. No prefix could be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)*\s*")
_SIGNATURE = "unsigned"  # some clients send reasoning back only if it has one
_GAP = "\n\n"  # between blocks of text
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(ContentPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}  # noqa: RUF012  (msgspec copies it)
    tool_use_id: str = ""
    content: Content = None
    is_error: bool | None = None

    def result(self) -> str | list[Json]:
        content, heading = content_of(self.content, "messages", _GAP), "Error: " * bool(self.is_error)
        return (
            heading + content if isinstance(content, str) else [{"type": "text", "text": heading}, *content]
        )


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    def plain(self) -> list[Json]:
        """The results of tools become messages of their own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, calls, thoughts, texts = [], [], [], []
        for block in self.content:
            if block.type == "tool_result":
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": block.result()})
            elif block.type == "tool_use":
                calls.append(requests.tool_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            else:
                texts.append(block)
        own: Json = {"role": self.role, "content": content_of(texts, "messages", _GAP), "tool_calls": calls}
        own["reasoning_content"] = "".join(thoughts) or None
        return results if results and not texts else [*results, own]


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def plain(self) -> Json:
        if self.type and self.type != "custom":
            raise requests.hosted_tool(self.type)
        described = {"name": self.name, "description": self.description, "strict": self.strict}
        return {"function": described | {"parameters": self.input_schema}}


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        others: Json = {"any": "required", "tool": {"function": {"name": self.name}}}
        return others.get(self.type, self.type)


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _Output(Struct):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class _Body(GenerationBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: Content = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: _Output = msgspec.field(default_factory=_Output)
    output_format: ResponseFormat | None = None  # its earlier place
    # Ignored: every prefix is cached, a prompt is never edited, and there is one place to run.
    cache_control: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None


def read(fields: Json, served: Served) -> Reply:
    body, options = requests.split_generation(fields, _Body)
    return _Reply(served, _request(body, options).jobs(served), body.stream)


def count_tokens(fields: Json, served: Served) -> Reply:
    request = _request(*requests.split_generation(fields, _Body))
    return Ready(served, {"input_tokens": len(request.prompt_tokens(served))})


def _request(body: _Body, options: Json) -> Request:
    system = _BILLING.sub("", text_of(body.system, "system", _GAP))
    messages = [{"role": "system", "content": system}] if system else []
    messages += [plain for message in body.messages for plain in message.plain()]
    thinks = body.thinking.type != "disabled"
    chat = ChatOptions(
        [tool.plain() for tool in body.tools],
        body.tool_choice.plain(),
        not body.tool_choice.disable_parallel_tool_use,
        continue_final_message=requests.goes_on(messages),
        reasoning_effort=body.output_config.effort if thinks else "none",
        template_variables={"enable_thinking": thinks},
    )
    return Request(
        {"stop": body.stop_sequences} | options,
        messages,
        chat,
        format=body.output_config.format or body.output_format,
        format_field="output_config",
        names={"stop": "stop_sequences"},
    )


class _Reply(BlockReply):
    def opening(self) -> bytes:
        unknown = {"stop_reason": None, "stop_sequence": None}
        return named_event({"type": "message_start", "message": self._message([]) | unknown})

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def _whole(self) -> Json:
        return self._message([_content(block) for block in self._blocks]) | self._ending()

    def _begin(self, block: Block) -> bytes:
        return self._event("start", content_block=_content(block))

    def _grow(self, block: Block, text: str) -> bytes:
        kind, name = _DELTAS[block.kind]
        return self._event("delta", delta={"type": kind, name: text})

    def _end(self, block: Block) -> bytes:
        signed = self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        return signed * (block.kind == "reasoning") + self._event("stop")

    def _event(self, stage: str, **fields: Any) -> bytes:
        return named_event({"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields})

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self._name}
        return head | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        job = self._job
        reason = {
            "tool_calls": "tool_use",
            "stop": "stop_sequence" if job.stop_string else "end_turn",
            "length": "model_context_window_exceeded" if job.result().context_full else "max_tokens",
        }[job.result().finish_reason]
        return {
            "stop_reason": reason,
            "stop_sequence": job.stop_string if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        tally = self.tally()
        return {
            "input_tokens": tally.prompt_tokens - tally.cached_tokens,
            "cache_read_input_tokens": tally.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": tally.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments() or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE * bool(block.text)}
    return {"type": "text", "text": block.text}
