"""POST /v1/responses: reads a conversation. Its `input` comes with any stored items written out."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.generation.options import ChatOptions, Effort, OptionError
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.openai.response_items import ResponseReply
from kilnlm_runtime.server.protocol.openai.response_tools import Offer, Tool, ToolChoice, function_name
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import (
    Content,
    GenerationBody,
    Request,
    ResponseFormat,
    Served,
    content_of,
    text_of,
)

_REPEATED = ("instructions", "max_output_tokens", "parallel_tool_calls", "previous_response_id", "store")


class _Item(Struct):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # of a custom tool
    output: Content = None


class _Text(Struct):
    format: ResponseFormat | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Body(GenerationBody, kw_only=True):
    input: Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    top_logprobs: Literal[0] = 0
    include: tuple[str, ...] = ()
    store: bool = True
    previous_response_id: str | None = None


def read(fields: Json, served: Served) -> Reply:
    body, given = requests.split_generation(fields, _Body)
    if "message.output_text.logprobs" in body.include:
        raise OptionError("`include` cannot give log-probabilities. Use /v1/chat/completions.", "include")
    if body.max_output_tokens is not None:
        given["max_tokens"] = body.max_output_tokens
    offer = Offer(body.tools, body.tool_choice)
    chat = ChatOptions(
        offer.functions, offer.choice, body.parallel_tool_calls, reasoning_effort=body.reasoning.effort
    )
    request = Request(given, _conversation(body), chat, format=body.text.format, format_field="text")
    repeated = {name: getattr(body, name) for name in _REPEATED}
    repeated |= {"tools": fields.get("tools") or [], "tool_choice": fields.get("tool_choice") or "auto"}
    with requests.prompt_in("input"):
        return ResponseReply(served, request.jobs(served), offer, body.stream, repeated)


def _conversation(body: _Body) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in body.input:
        if item.type.endswith("_output"):
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": content_of(item.output, "input")}
            )
        elif item.type == "message" and item.role != "assistant":
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role, "content": content_of(item.content, "input")})
        else:  # the assistant's items in a row make one turn
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(
                    {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
                )
            if item.type.endswith("_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = requests.tool_call(item.call_id, function_name(item.namespace, item.name), arguments)
                messages[-1]["tool_calls"].append(call)
            else:
                text = text_of(item.content, "input")
                messages[-1]["content" if item.type == "message" else "reasoning_content"] += text
    return messages
