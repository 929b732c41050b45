"""POST /v1/responses: reads the request as a conversation. Nothing is stored between requests."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kilnlm_runtime.generation.options import ChatOptions, Effort, OptionError, checked_options
from kilnlm_runtime.generation.prompts import Check
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol import requests
from kilnlm_runtime.server.protocol.replies import Reply
from kilnlm_runtime.server.protocol.requests import GenerationBody, Json, ResponseFormat
from kilnlm_runtime.server.protocol.response_items import ResponseReply


class _TextPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class _Item(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[_TextPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[_TextPart] = ""


class _Text(Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Body(GenerationBody, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    top_logprobs: Literal[0] = 0


def read(data: bytes, model: Model, check: Check) -> Reply:
    fields = requests.given_fields(data)
    for name in fields.keys() & {"previous_response_id", "conversation"}:
        raise OptionError(
            f"This server stores nothing, so it takes no `{name}`. Send the whole `input`.", name
        )
    body, given = requests.split_generation(fields, _Body)
    if body.max_output_tokens is not None:
        given["max_tokens"] = body.max_output_tokens
    chat = ChatOptions(
        list(map(_nested, body.tools)),
        _nested(body.tool_choice),
        body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
    )
    with requests.formatted(given, body.text.format, "text") as options:
        (job,) = model.jobs.for_turn(_conversation(body), checked_options(options), chat, check=check)
    repeated = (
        "instructions",
        "max_output_tokens",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "temperature",
    )
    return ResponseReply(model, job, body.stream, {name: getattr(body, name) for name in repeated})


def _nested(tool: Any) -> Any:
    """A tool, or the choice of one, as a chat request has it."""
    return {"type": tool.get("type", "function"), "function": tool} if isinstance(tool, dict) else tool


def _conversation(body: _Body) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [_Item(content=body.input)] if isinstance(body.input, str) else body.input:
        text = _text(item.content)
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": "system" if item.role == "developer" else item.role, "content": text})
        else:  # the assistant's items in a row make one turn
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(
                    {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
                )
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            else:
                messages[-1]["content" if item.type == "message" else "reasoning_content"] += text
    return messages


def _text(content: str | list[_TextPart] | None) -> str:
    return "".join(part.text for part in content) if isinstance(content, list) else content or ""
