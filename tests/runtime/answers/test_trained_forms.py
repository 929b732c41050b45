"""What trained models write, beyond what their templates do, passes the masks and is read as it was meant."""

import itertools
import json

import pytest

from kilnlm_runtime.errors import UsageError
from tests.support.schemas import validate
from tests.support.scripted_answers import (
    GEMMA,
    GEMMA_MARKS,
    GPT_OSS,
    OTHER_NOTATIONS,
    OWN_FORMAT,
    QWEN,
    TOOLS,
    calls_of,
)

QWEN_35, LFM2 = "Qwen3.5-4B", "LFM2.5-8B-A1B"
NOTATIONS = [QWEN, QWEN_35, GEMMA, LFM2]
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
READ = {"properties": {"path": TEXT, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}
THOUGHT, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def offer(parameters, **more):
    function = {"name": "f", "parameters": {"type": "object"} | parameters, **more}
    return {"tools": [{"type": "function", "function": function}], "reasoning_effort": "none"}


def taking(schema, **more):
    return offer({"properties": {"it": schema}, "required": ["it"]}, **more)


def tags(**values):
    entries = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{entries}</function>\n</tool_call>"


def gemma(entries):
    return "<|tool_call>call:f{" + entries.replace("`", '<|"|>') + "}<tool_call|>"


def python(entries):
    return f"<|tool_call_start|>[f({entries})]<|tool_call_end|>"


@pytest.mark.parametrize("name", OWN_FORMAT)
def test_arguments_come_in_any_order(family, name):
    model, usual = family(name), {"path": "a.py", "offset": 10, "limit": 20}
    for keys in itertools.permutations(usual):
        # Some templates sort the keys, so they are written under names that keep their order.
        text = model.written([("f", {f"KEY{at}": usual[key] for at, key in enumerate(keys)})])
        for at, key in enumerate(keys):
            text = text.replace(f"KEY{at}", key)
        ((_, arguments),) = calls_of(model.play(text, **offer(READ)))
        assert (arguments, tuple(arguments)) == (usual, keys)


@pytest.mark.parametrize("text", [tags(offset=1), tags(path="a", limit=1, LIMIT=2).replace("LIMIT", "limit")])
def test_no_required_argument_is_missing_and_none_comes_twice(family, text):
    with pytest.raises(AssertionError, match="masked"):
        family(QWEN_35).play(text, **offer(READ))


VALUES = [
    ({"type": ["string", "null"], "enum": ["km", "mi", None]}, ["km", None]),
    ({"anyOf": [{"enum": ["km", "mi"]}, {"type": "null"}]}, ["mi", None]),
    (TEXT | {"format": "date"}, ["2024-02-29"]),
    (TEXT | {"format": "uri"}, ["https://example.org/a?b=c"]),
    (TEXT | {"format": "path"}, ["/a b"]),
    (TEXT | {"pattern": "^[A-Z]{3}$"}, ["OSL"]),
    (TEXT | {"pattern": r"\.py$", "maxLength": 9}, ["a b.py"]),
    (TEXT | {"pattern": "^a|b$"}, ["ax", "xb"]),
    (TEXT | {"pattern": r"^(a|[|)])\$"}, ["|$ each"]),
    (TEXT | {"maxLength": 4000}, ["a <|b|> c\n</para\n\n<"]),
    (TEXT | {"nullable": True}, ["km", None]),
    (TEXT | {"x-order": 1, "examples": ["a"]}, ["km", "", "12", "null", "if a < b:\n\t[x] = {y}"]),
    ({"type": "object"}, [{"accept": "a/b", "X-Id": [1, {"z": None}]}, {}]),
    ({"type": "array"}, [[1, "a", [True]], []]),
    ({}, ["km", 1.5, {"a": 1}, "[1 2]"]),
    ({"type": ["integer", "string"]}, [12, "12 cats"]),
    ({"type": "number", "minimum": -1, "maximum": 1}, [-0.25, 1, 1e-07, -2.5e-12]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-5}, [1e-05, 3e-06]),
    ({"type": "number", "minimum": 2}, [2, 6.02e23]),
    (TEXT | {"pattern": r"\S"}, ["one\ntwo"]),
    ({"type": "array", "items": {"properties": {"b": INTEGER, "a": INTEGER}}}, [[{"a": 1, "b": 2}]]),
]
LOOSE = [
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": INTEGER}, {"a": 1}, {"a": "x"}),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["x"]),
    ({"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 9}]}, 12, "x"),
    (TEXT | {"pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3}, "a.b", "long"),
    (INTEGER | {"not": {"const": 1}}, 2, "x"),
    (INTEGER | {"if": {"minimum": 3}, "then": {"multipleOf": 2}}, 4, "x"),
    (INTEGER | {"$ref": "other.json#/a"}, 4, "x"),
    ({"type": "number", "maximum": 1e-5, "not": {"const": 0}}, 1e-5, 2e-5),
]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(("schema", "values"), VALUES, ids=[json.dumps(schema) for schema, _ in VALUES])
def test_a_value_is_written_as_the_template_writes_it_whatever_its_keywords(family, name, schema, values):
    model = family(name)
    for value in values:
        calls = [("f", {"it": value})]
        assert calls_of(model.play(model.written(calls), **taking(schema))) == calls


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_text_with_a_large_bound_can_end(family, name, strict):
    model, calls = family(name), [("f", {"it": "a\nb"})]
    options = taking({"type": ["string", "integer"], "maxLength": 100_000}, strict=strict)
    assert calls_of(model.play(model.written(calls), **options)) == calls


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        (GEMMA, gemma("it:{accept:`a, b:c`,Content-Type:1}"), {"accept": "a, b:c", "Content-Type": 1}),
        (GEMMA, gemma("""it: {`a`: 1, "b": "x\\ny", 'c': `\\n"`}"""), {"a": 1, "b": "x\ny", "c": '\\n"'}),
        (LFM2, python(r"it='one\ntwo'"), "one\ntwo"),
        (LFM2, python(r"it='it\'s \\ \d é \x41'"), "it's \\ \\d é A"),
        (LFM2, python('it="one\ntwo \\"2\\""'), 'one\ntwo "2"'),
        (LFM2, python("""it={'a': [True, None], "b": false}"""), {"a": [True, None], "b": False}),
        (QWEN_35, tags(it="True"), True),
        (QWEN_35, tags(it='{\n  "a": [\n    1\n  ]\n}'), {"a": [1]}),
        ("Qwen3-Coder", tags(it="[1]").removeprefix("<tool_call>\n"), [1]),
        (QWEN, '<tool_call>{"name":"f","arguments":{"it":["\\u00e9",1]}}</tool_call>', ["é", 1]),
    ],
)
def test_other_spellings(family, name, text, value):
    for pieces in [[], GEMMA_MARKS][: 1 + (name == GEMMA)]:
        schema = {"type": {dict: "object", list: "array", str: "string", bool: "boolean"}[type(value)]}
        assert calls_of(family(name, *pieces).play(text, **taking(schema))) == [("f", {"it": value})]


@pytest.mark.parametrize("rule", [{"enum": ["it's\n", "b"]}, {"pattern": "^i"}, {"maxLength": 5}])
def test_pythons_escapes_pass_a_rule_on_the_text(family, rule):
    result = family(LFM2).play(python(r"it='it\'s\n'"), **taking(TEXT | rule))
    assert calls_of(result) == [("f", {"it": "it's\n"})]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(("schema", "good", "bad"), LOOSE, ids=[json.dumps(each[0]) for each in LOOSE])
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(family, name, schema, good, bad):
    model = family(name)
    assert model.play("hi", **taking(schema)).text == "hi"
    assert calls_of(model.play(model.written([("f", {"it": good})]), **taking(schema))) == [
        ("f", {"it": good})
    ]
    with pytest.raises(AssertionError, match="masked"):
        model.play(model.written([("f", {"it": bad})]), **taking(schema))
    with pytest.raises(UsageError, match="of f cannot be `strict`"):
        model.job(**taking(schema, strict=True))


def test_a_lenient_schema_is_enforced_as_far_as_it_can_be(family):
    model = family(QWEN)
    for schema, good, bad in LOOSE[:-2]:  # an answer takes no remote reference, and no exponent within bounds
        options = {"json_schema": schema | {"x-guidance": {"lenient": True}}, "reasoning_effort": "none"}
        assert json.loads(model.play(json.dumps(good), **options).text) == good
        with pytest.raises(AssertionError, match="masked"):
            model.play(json.dumps(bad), **options)


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_cannot_run_on_and_a_text_of_digits_can(family, name, kind):
    model = family(name)
    for schema, value in [({"type": kind}, int("9" * 24)), (TEXT, "9" * 99)]:
        calls = [("f", {"it": value})]
        assert calls_of(model.play(model.written(calls), **taking(schema))) == calls
    with pytest.raises(AssertionError, match="masked"):
        model.play(model.written([("f", {"it": int("9" * 25)})]), **taking({"type": kind}))


@pytest.mark.parametrize(("kind", "start"), [("integer", ""), ("number", "0."), ("number", "1e")])
def test_an_answer_that_is_a_number_cannot_run_on(family, kind, start):
    with pytest.raises(AssertionError, match=f"masked after {start}{'1' * 24}(?!1)"):
        family(QWEN).play(start + "1" * 30, json_schema={"type": kind}, reasoning_effort="none")


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_mask_allows_fits_a_strict_tool(family, name):
    model = family(name)
    for seed, (schema, _) in enumerate(VALUES):
        options = taking(schema, strict=True) | {"tool_choice": "required", "parallel_tool_calls": False}
        for call in model.ramble(seed, max_tokens=300, **options).tool_calls * ("nullable" not in schema):
            validate(call["function"]["arguments"], options["tools"][0]["function"]["parameters"])


OPENINGS = {
    QWEN: "<think>\n",
    QWEN_35: "",
    GEMMA: "<|channel>thought\n",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]",
}


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", OPENINGS)
def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_with_it(family, name, choice):
    model, calls = family(name), [("find", {"text": "a b"}), ("find_all", {})]
    options = {"tools": TOOLS, "tool_choice": choice, "reasoning_effort": "low"}
    start, both, last = OPENINGS[name] + "SO\n", model.written(calls), model.written(calls[1:])
    result = model.play(start + both, **options)
    assert (result.reasoning, calls_of(result), result.finish_reason) == ("SO", calls, "tool_calls")
    result = model.play(f"{start}{both} OR\n{last}\n", **options)
    assert (result.reasoning, calls_of(result)) == (f"SO\n{both} OR", calls[1:])
    result = model.play(start + both + model.closing + last, **options)
    assert (result.reasoning, calls_of(result)) == (f"SO\n{both}", calls[1:])
    if choice == "auto":
        for rest, text in [(both + model.closing + "NO", "NO"), (both + " OR NOT", ""), (both[:-1], "")]:
            result = model.play(start + rest, **options)
            assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("name", [QWEN, "ibm-granite-granite-3.3-2B-Instruct", *OTHER_NOTATIONS])
@pytest.mark.parametrize("pieces", [[], ["<tool_call>", *GEMMA_MARKS]])
def test_prose_may_mention_the_marks_of_a_call(family, name, pieces):
    model, options = family(name, *pieces), {"tools": TOOLS, "reasoning_effort": "none"}
    text = "Use `<tool_call>`, or <tool_call> tags, <|tool_call> or <function=x>.\n<tool_call>\nis one."
    result = model.play(model.tokenizer.encode(text, add_bos=False), **options)
    assert (result.text.replace("<|tool_call>", ""), result.tool_calls) == (
        text.replace("<|tool_call>", ""),
        [],
    )
    result = model.play(f"Say <tool_call> so:\n{model.written([('find_all', {})])}", **options)
    assert (result.text, calls_of(result)) == ("Say <tool_call> so:", [("find_all", {})])


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize(
    ("name", "text", "reasoning"),
    [
        (GPT_OSS, f"{THOUGHT}A{NEXT}{THOUGHT}B{NEXT}{FINAL}C", "A\nB"),
        (GPT_OSS, f"<|channel|>commentary{THOUGHT}A{NEXT}<|channel|>commentary to=assistant{FINAL}C", "A"),
        (GPT_OSS, f"{THOUGHT}A{NEXT}<|channel|>final <|constrain|>json<|message|>C<|end|>", "A"),
        (GPT_OSS, f"{THOUGHT}A{NEXT}<|channel|>commentary<|message|>C{NEXT}<|channel|>commentary", "A"),
        (GPT_OSS, f"{FINAL}C{NEXT}{THOUGHT}A", "A"),
        (GPT_OSS, f" to=python<|channel|>commentary<|message|>A{NEXT}{FINAL}C", "A"),
        (GEMMA, "<|channel>thought\nA<channel|>C<channel|>", "A"),
        (GEMMA, "C<channel|>", None),
        (GEMMA, "<|channel><|channel>thought\nA<channel|><|channel>thought\nB<channel|>C", "A\nB"),
    ],
)
def test_no_mark_of_a_channel_reaches_the_text(family, name, text, reasoning, tools):
    for effort in ("low", "none"):
        result = family(name).play(text, tools=tools, reasoning_effort=effort)
        assert (result.reasoning, result.text) == (reasoning, "C")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.find_all code",
        "<|channel|>analysis to=functions.find_all <|constrain|>json",
        "<|channel|>commentary to=functions.find_all",
        " to=functions.find_all<|channel|>analysis json",
    ],
)
def test_gpt_oss_may_call_on_either_channel(family, header, choice):
    model = family(GPT_OSS)
    for before, reasoning in [("", None), (f"{THOUGHT}A{NEXT}", "A")]:
        result = model.play(f"{before}{header}<|message|>{{}}", tools=TOOLS, tool_choice=choice)
        assert (result.reasoning, result.text, calls_of(result)) == (reasoning, "", [("find_all", {})])
