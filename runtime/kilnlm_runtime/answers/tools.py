"""The tools that a caller offers, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kilnlm_runtime.answers import schemas
from kilnlm_runtime.answers.call_formats import NAME
from kilnlm_runtime.generation.options import OptionError, checked

MAX_TOOLS = 512
_SAY_NOTHING = {"type", "properties", "required", "title", "description", "$schema"}


class _Function(Struct):
    name: Annotated[str, Meta(pattern=rf"^{NAME}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Offer(Struct):
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]
    tool_choice: Literal["auto", "none", "required"] | _Tool
    parallel_tool_calls: bool


@dataclass(frozen=True)
class Tools:
    shown: list[dict[str, Any]]  # for the template
    callable: dict[str, dict[str, Any]]  # the schema of each one that the answer may call
    required: bool
    parallel: bool
    strict: tuple[str, ...] = ()  # the names of those that are refused if a keyword cannot be enforced


def checked_tools(tools: Sequence[Any] | None, choice: Any, parallel: bool) -> Tools | None:
    """None if the answer cannot be a call."""
    given = {"tools": schemas.plain_json(tools or [], "tools"), "tool_choice": choice or "auto"}
    offer = checked(given | {"parallel_tool_calls": parallel}, _Offer)
    functions = {tool.function.name: tool.function for tool in offer.tools}
    if len(functions) < len(offer.tools):
        raise OptionError("Two of the `tools` have the same name. Rename one.", "tools")
    named = offer.tool_choice.function.name if isinstance(offer.tool_choice, _Tool) else None
    required = bool(named) or offer.tool_choice == "required"
    if required and not (named in functions if named else functions):
        raise OptionError("`tool_choice` asks for a tool that is not in `tools`. Add it.", "tool_choice")
    if not functions or offer.tool_choice == "none":
        return None
    return Tools(
        shown=[_shown(function) for function in functions.values()],
        callable={name: _arguments(functions[name]) for name in ([named] if named else functions)},
        required=required,
        parallel=offer.parallel_tool_calls and not named,
        strict=tuple(name for name, function in functions.items() if function.strict),
    )


def not_strict(name: str, cause: str) -> OptionError:
    return OptionError(
        f"The parameters of {name} cannot be `strict`: {cause}. Change that part, or leave `strict` out.",
        "tools",
    )


def _shown(function: _Function) -> dict[str, Any]:
    """Templates fail on a part that is missing."""
    parameters = {"type": "object", "properties": {}} | (function.parameters or {})
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _arguments(function: _Function) -> dict[str, Any]:
    schema = {"type": "object"} | (function.parameters or {})
    if schema["type"] != "object":
        raise OptionError(
            f"In `tools`, the parameters of {function.name} must have the type object.", "tools"
        )
    if not schema.get("properties") and schema.keys() <= _SAY_NOTHING:
        schema["additionalProperties"] = bool(schema.get("required"))  # or it takes no arguments
    return schema
