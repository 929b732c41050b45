"""Tells the schemas that are plain enough to be written in another notation than JSON."""

import re
from typing import Any

Schema = dict[str, Any]

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "x-guidance"}
_NOTES |= {"$defs", "definitions"}


def branches(schema: Schema, root: Schema) -> list[Schema]:
    """Schemas, without their notes, that together allow what this one does."""
    schema = _referent(schema, root)
    if schema.keys() == {"anyOf"} and all(isinstance(choice, dict) for choice in schema["anyOf"]):
        return [_referent(choice, root) for choice in schema["anyOf"]]
    if len(schema) == 1 and isinstance(schema.get("type"), list):
        return [{"type": each} for each in schema["type"]]
    return [schema]


def is_plain_text(schema: Schema) -> bool:
    """Text of some length, or one of some texts."""
    if "enum" in schema:
        words = all(isinstance(text, str) and re.fullmatch("[^'<]+", text) for text in schema["enum"])
        return (
            words
            and bool(schema["enum"])
            and {"type": "string"} | schema == {"type": "string", "enum": schema["enum"]}
        )
    return schema.get("type") == "string" and _only_counts(schema, "minLength", "maxLength")


def is_plain_list(schema: Schema) -> bool:
    rest = {key: value for key, value in schema.items() if key != "items"}
    listed = schema.get("type") == "array" and isinstance(schema.get("items"), dict)
    return listed and _only_counts(rest, "minItems", "maxItems")


def is_plain_object(schema: Schema) -> bool:
    """One that its listed properties can fill, and whose keys need no quotes."""
    listed = schema.get("properties", {})
    return (
        schema.get("type") == "object"
        and _constraints(schema).keys() <= {"type", "properties", "required", "additionalProperties"}
        and bool(listed or schema.get("additionalProperties") is False)
        and all(name in listed for name in schema.get("required", ()))
        and all(re.fullmatch(r"[\w.-]+", name) and isinstance(each, dict) for name, each in listed.items())
    )


def _referent(schema: Schema, root: Schema) -> Schema:
    schema = _constraints(schema)
    path = re.fullmatch(r"#/(\$defs|definitions)/([\w.-]+)", str(schema.get("$ref")))
    found = root.get(path[1], {}).get(path[2]) if path and len(schema) == 1 else None
    return _constraints(found) if isinstance(found, dict) else schema


def _constraints(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _NOTES}


def _only_counts(schema: Schema, least: str, most: str) -> bool:
    low, high = schema.get(least, 0), schema.get(most, 1 << 30)
    counts = isinstance(low, int) and isinstance(high, int) and 0 <= low <= high and high > 1
    return counts and schema.keys() <= {"type", least, most}
