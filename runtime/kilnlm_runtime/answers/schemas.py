"""Prepares a caller's JSON schema for llguidance."""

import json
from typing import Any

from kilnlm_runtime.generation.options import OptionError

MAX_DEPTH = 64
# One way to space the text, so that the model cannot pad it for ever, and what lies between values is forced.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", *_BRANCHES)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ADD_PROPERTIES = ("additionalProperties", "patternProperties", "minProperties", "$ref", *_BRANCHES)


def plain_json(value: Any, option: str) -> Any:
    """A copy that holds only JSON's types, and is shallow enough to walk."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"Invalid `{option}`: {error}. Give plain JSON data.", option) from None
    level = [copy]
    for _ in range(MAX_DEPTH):
        level = [item for each in level for item in _children(each)]
    if level:
        raise OptionError(f"Invalid `{option}`: it nests more than {MAX_DEPTH} deep. Flatten it.", option)
    return copy


def for_grammar(schema: dict[str, Any], option: str) -> dict[str, Any]:
    """Whatever fits the result also fits `schema`."""
    schema = plain_json(schema, option)
    _narrow(schema, close=not _merges(schema))
    chosen = schema.get("x-guidance")
    return schema | {"x-guidance": LAYOUT | (chosen if isinstance(chosen, dict) else {})}


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _subschemas(schema: dict[str, Any]) -> list[dict[str, Any]]:
    held = [schema.get(key) for key in _HOLD_SCHEMAS]
    found = [item for each in held for item in (each if isinstance(each, list) else [each])]
    found += [item for key in _NAME_SCHEMAS for item in _children(schema.get(key))]
    return [item for item in found if isinstance(item, dict)]


def _merges(schema: dict[str, Any]) -> bool:
    """Whether any object gets its properties from more than one place."""
    sources = [key for key in ("properties", "$ref", *_BRANCHES) if key in schema]
    return (
        len(sources) > 1 or len(_children(schema.get("allOf"))) > 1 or any(map(_merges, _subschemas(schema)))
    )


def _narrow(schema: dict[str, Any], close: bool) -> None:
    if schema.get("format") not in _FORMATS:  # to JSON Schema it is only a note
        schema.pop("format", None)
    listed = schema.get("properties")
    # Left open, an object invites a small model to invent keys until the context is full.
    if close and listed and isinstance(listed, dict) and not any(key in schema for key in _ADD_PROPERTIES):
        schema["additionalProperties"] = any(str(n) not in listed for n in _children(schema.get("required")))
    for subschema in _subschemas(schema):
        _narrow(subschema, close)
