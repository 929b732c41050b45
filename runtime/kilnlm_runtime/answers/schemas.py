"""Prepares a caller's JSON schema for llguidance."""

import json
import re
from typing import Any

from kilnlm_runtime.generation.options import OptionError

MAX_DEPTH = 140  # of JSON. An object in a schema takes two levels, so this has room for 64
_DEEPEST_IN_PLACE = 36  # schemas, as llguidance reads no JSON that is deeper than 128
# One way to space the text, so that the model cannot pad it for ever, and what lies between values is forced.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:([0-5][0-9]|60)(\.[0-9]{{1,9}})?([zZ]|[+-]{_MINUTE})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_ATOM = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"
# Those that llguidance enforces in JSON, with our own patterns for text in other notations.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": "P(([0-9]+[YMWD]){1,3}|([0-9]+[YMD]){0,3}T([0-9]+[HMS]){1,3})",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,6}})?::({_GROUP}(:{_GROUP}){{0,6}})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}
_BEYOND_REGULAR = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[1-9bBk])")  # look-around, back-references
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
    """Whatever fits the result also fits `schema`, unless that asks to be lenient."""
    schema = plain_json(schema, option)
    chosen = schema.get("x-guidance")
    guidance = LAYOUT | (chosen if isinstance(chosen, dict) else {})
    close, level, moved = not _merges(schema), [schema], dict[str, Any]()
    for depth in range(MAX_DEPTH):
        below = [subschema for each in level for subschema in _subschemas(each)]
        for each in level:
            _narrow(each, close, bool(guidance.get("lenient")))
            if depth == _DEEPEST_IN_PLACE:
                name = f"kilnlm-{len(moved)}"
                moved[name] = dict(each)
                each.clear()
                each["$ref"] = f"#/$defs/{name}"
        level = below
    if moved and isinstance(schema.setdefault("$defs", {}), dict):
        schema["$defs"] |= moved
    return schema | {"x-guidance": guidance}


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


def _narrow(schema: dict[str, Any], close: bool, lenient: bool) -> None:
    if str(schema.get("format")) not in FORMATS:  # to JSON Schema it is only a note
        schema.pop("format", None)
    if lenient and _BEYOND_REGULAR.search(str(schema.get("pattern"))):
        del schema["pattern"]
    listed = schema.get("properties")
    # Left open, an object invites a small model to invent keys until the context is full.
    if close and listed and isinstance(listed, dict) and not any(key in schema for key in _ADD_PROPERTIES):
        schema["additionalProperties"] = any(str(n) not in listed for n in _children(schema.get("required")))
