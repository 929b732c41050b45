"""Flattens a tool's JSON schema into shapes: schemas of one type, with no references or branches on top."""

import json
from typing import Any
from urllib.parse import unquote

from kilnlm_runtime.answers.trials import TooCostlyError

Schema = dict[str, Any]

_COUNT, _NUMBER, _SCHEMA = (int,), (int, float), (dict, bool)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that bear on each type, and what each must hold. Any other is a note, or cannot be enforced.
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": (str,), "format": (str,)},
    "number": dict.fromkeys(_BOUNDS, _NUMBER),
    "integer": dict.fromkeys(_BOUNDS, _NUMBER),
    "boolean": {},
    "null": {},
    "array": {"items": _SCHEMA, "prefixItems": (list,), "minItems": _COUNT, "maxItems": _COUNT},
    "object": {"properties": (dict,), "required": (list,), "minProperties": _COUNT, "maxProperties": _COUNT}
    | {"additionalProperties": _SCHEMA, "patternProperties": (dict,), "propertyNames": (dict,)},
}
_HOLDS = {"enum": (list,)} | {key: kinds for each in _KEYWORDS.values() for key, kinds in each.items()}
_TYPES = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MOST = 1 << 20  # a larger count is as good as none
_LONGEST = 4096  # each character that is counted costs llguidance states, of which an answer may run out
_DEEPEST = 64  # references and branches around one value
_MAX_WORK = 200_000  # about a third of a second


class InexactError(Exception):
    """Names what a strict tool's grammar could not enforce."""


class Budget:
    def __init__(self) -> None:
        self._left = _MAX_WORK

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise TooCostlyError("the schemas are too large, or branch too often")


class Shapes:
    def __init__(self, root: Schema, strict: bool = False, budget: Budget | None = None) -> None:
        self.root, self.strict, self._budget = root, strict, budget or Budget()

    def of(self, schema: Any) -> list[Schema]:
        """Together they allow what the schema does. Only a scalar's has an `enum`."""
        return [shape for flat in self._flat(schema, 0) for shape in self._typed(flat)]

    def of_argument(self, name: str) -> list[Schema]:
        objects = [shape for shape in self.of(self.root) if shape["type"] == "object"]
        return self.of({"anyOf": [each.get("properties", {}).get(name, others(each)) for each in objects]})

    def give_up(self, what: str) -> None:
        if self.strict:
            raise InexactError(what)

    def _flat(self, schema: Any, depth: int) -> list[Schema]:
        if depth > _DEEPEST:
            raise TooCostlyError(f"references and branches nest more than {_DEEPEST} deep")
        self._budget.spend(_size(schema))
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        parts = [self._referent(schema["$ref"])] if "$ref" in schema else []
        choices = [[part] for part in parts + _listed(schema.get("allOf"))]
        choices += [listed for key in ("anyOf", "oneOf") if (listed := _listed(schema.get(key)))]
        flats = [_own(schema)]
        for choice in choices:
            theirs = [flat for each in choice for flat in self._flat(each, depth + 1)]
            flats = [self._both(one, other) for one in flats for other in theirs]
        return flats + [{"type": ["null"]}] * (schema.get("nullable") is True)

    def _referent(self, reference: Any) -> Any:
        place, *path = unquote(str(reference)).split("/")
        found: Any = self.root if place == "#" else None
        for step in path:
            found = {str(n): each for n, each in enumerate(found)} if isinstance(found, list) else found
            self._budget.spend(len(found) // 16 if isinstance(found, dict) and step.isdigit() else 1)
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        if found is None:
            self.give_up(f"the reference {reference}")
        return found

    def _both(self, one: Schema, other: Schema) -> Schema:
        self._budget.spend(_size(one) + _size(other))
        both = one | other
        for key in one.keys() & other.keys() - {"properties"}:
            a, b = one[key], other[key]
            if key in ("type", "enum"):
                theirs = set(map(json.dumps, b))
                both[key] = [each for each in a if json.dumps(each) in theirs]
            elif key == "required":
                both[key] = a + b
            elif key in ("items", "additionalProperties", "propertyNames"):
                both[key] = {"allOf": [a, b]}
            elif key.lower().removeprefix("exclusive").startswith(("min", "max")):
                both[key] = max(a, b) if "min" in key.lower() else min(a, b)
            elif a != b:
                self.give_up(f"two of `{key}` on one value")
        for side, rest in ((one, other), (other, one)):
            if "prefixItems" in side and "items" in rest:
                self.give_up("`prefixItems` merged with `items`")
        for name in (names := one.get("properties", {}) | other.get("properties", {})):
            sides = (side.get("properties", {}).get(name, others(side)) for side in (one, other))
            rules = [rule for rule in sides if rule is not True]
            names[name] = rules[0] if len(rules) == 1 else {"allOf": rules}
        return both | ({"properties": names} if names else {})

    def _typed(self, flat: Schema) -> list[Schema]:
        implied = [kind for kind, keywords in _KEYWORDS.items() if flat.keys() & keywords.keys()]
        kinds, shapes = flat.get("type", _KEYWORDS if "enum" in flat else implied or _KEYWORDS), []
        for kind in kinds:
            shape = {"type": kind} | {key: flat[key] for key in _KEYWORDS[kind] if key in flat}
            if not self.strict and shape.get("maxLength", 0) > _LONGEST:
                del shape["maxLength"]
            values = [value for value in flat.get("enum", ()) if type_of(value) == kind]
            if "enum" not in flat:
                shapes += [] if kind == "integer" and "number" in kinds else [shape]
            elif kind in ("array", "object"):
                shapes += map(_constant, values)
            elif values:
                shapes.append(shape | {"enum": values})
        return shapes


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def others(shape: Schema) -> Any:
    """The schema of the properties that an object does not list."""
    rest = shape.get("additionalProperties", not shape.get("patternProperties"))
    patterned = list(shape.get("patternProperties", {}).values())
    return {"anyOf": [*patterned, rest]} if patterned else rest


def _own(schema: Schema) -> Schema:
    if isinstance(schema.get("items"), list):  # a tuple, as older drafts write it
        schema = schema | {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    own = {
        key: value
        for key, value in schema.items()
        if type(value) in _HOLDS.get(key, ()) and (_HOLDS[key] != _COUNT or 0 <= value <= _MOST)
    }
    for bound in ("Minimum", "Maximum"):  # older drafts again
        if schema.get(f"exclusive{bound}") is True and bound.lower() in own:
            own[f"exclusive{bound}"] = own.pop(bound.lower())
    named = _listed(schema.get("type")) or [schema.get("type")]
    if kinds := [kind for kind in _KEYWORDS if kind in named or (kind == "integer" and "number" in named)]:
        own["type"] = kinds
    return own | ({"enum": [schema["const"]]} if "const" in schema else {})


def _constant(value: Any) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    listed = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": listed, "required": list(value), "additionalProperties": False}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _size(schema: Any) -> int:
    values = schema.values() if isinstance(schema, dict) else ()
    return 1 + len(values) + sum(len(value) for value in values if isinstance(value, list | dict))
