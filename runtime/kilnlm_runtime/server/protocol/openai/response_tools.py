"""The Responses API's kinds of tools, as the plain functions that chat templates know."""

from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.requests import hosted_tool

# Agents offer these unasked. OpenAI would run them, so here the model is not told of them.
_HOSTED = ("web_search", "image_generation", "tool_search")
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class Tool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format = msgspec.field(default_factory=_Format)  # of a custom tool, which takes one text
    tools: list["Tool"] = []  # of a namespace


class ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["ToolChoice"] = []


class Offer:
    def __init__(self, tools: list[Tool], choice: str | ToolChoice) -> None:
        self.functions: list[Json] = []
        self._calls: dict[str, Json] = {}  # for each function, how the client names a call of it
        for tool in tools:
            if tool.type == "namespace":
                for index, member in enumerate(tool.tools):
                    self._add(member, tool.name, None if index else tool.description)
            elif not tool.type.startswith(_HOSTED):
                self._add(tool)
        self.choice: str | Json
        if isinstance(choice, str):
            self.choice = choice
        elif choice.type == "allowed_tools":
            allowed = {function_name(each.namespace, each.name) for each in choice.tools}
            self.functions = [each for each in self.functions if each["function"]["name"] in allowed]
            self.choice = choice.mode
        else:
            self.choice = {"function": {"name": function_name(choice.namespace, choice.name)}}

    def call(self, function: str) -> Json:
        """The `type`, the `name` and any `namespace` of an item that calls it."""
        return self._calls.get(function, {"type": "function_call", "name": function})

    def _add(self, tool: Tool, namespace: str | None = None, preface: str | None = None) -> None:
        if tool.type not in ("function", "custom"):
            raise hosted_tool(tool.type)
        name, custom, format = function_name(namespace, tool.name), tool.type == "custom", tool.format
        grammar = format.definition and f"`input` fits this {format.syntax} grammar:\n{format.definition}"
        function = {
            "name": name,
            "description": "\n\n".join(filter(None, [preface, tool.description, grammar])),
            "parameters": _ONE_TEXT | {"additionalProperties": False} if custom else tool.parameters,
            "strict": tool.strict,
        }
        self.functions.append({"type": "function", "function": function})
        call = {"type": "custom_tool_call" if custom else "function_call", "name": tool.name}
        self._calls[name] = call | ({"namespace": namespace} if namespace else {})


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    with suppress(msgspec.DecodeError):  # the call was cut short
        return msgspec.json.decode(arguments).get("input", "")
    return ""
