"""Reasoning and tool calls, from each family's real template. A script stands in for the model."""

import itertools
import json

import msgspec
import numpy as np
import pytest

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.generation.options import checked_chat_options
from kilnlm_runtime.generation.prompts import JobMaker
from tests.support import llama_cpp_source
from tests.support.schemas import SCHEMAS as VARIED
from tests.support.schemas import validate
from tests.support.scripted_answers import (
    CONTROL,
    END,
    GEMMA,
    GEMMA_MARKS,
    GENERIC,
    GPT_OSS,
    LLAMA,
    OTHER_NOTATIONS,
    OWN_FORMAT,
    QUESTION,
    QWEN,
    SCHEMAS,
    TOOLS,
    calls_of,
    conversation,
)
from tests.support.vocabularies import load

CALLS = [("find", {"text": 'é京 "}" \\ </tool_call> [ARGS]', "in": [1, None]}), ("find_all", {})]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", OWN_FORMAT)
def test_calls_are_read_back_as_the_template_writes_them_byte_by_byte(family, name, choice):
    model, calls = family(name), CALLS[:1] if "meta-llama" in name or name == GPT_OSS else CALLS
    assert "You can call these tools" not in model.prompt([QUESTION], tools=TOOLS)
    result = model.play(model.written(calls), tools=TOOLS, tool_choice=choice, reasoning_effort="none")
    assert (calls_of(result), result.text, result.finish_reason) == (calls, "", "tool_calls")
    assert len({call["id"] for call in result.tool_calls}) == len(calls)
    answers = [{"role": "tool", "tool_call_id": call["id"], "content": "FOUND"} for call in result.tool_calls]
    assert model.prompt([QUESTION, result.message, *answers], tools=TOOLS).count("FOUND") == len(calls)


@pytest.mark.parametrize("name", [QWEN, LLAMA, "Qwen3-Coder"])
def test_a_token_may_end_anywhere_in_reasoning_or_a_call(family, name):
    calls = [("find", {"text": "}"})]
    before = "<think>\nSO\n</think>\n\nLOOK\n" if name == QWEN else ""
    text = before + family(name).written(calls)
    pieces = sorted({text[at : at + 9] for at in range(len(text) - 1)} | {text[:n] for n in range(2, 9)})
    model = family(name, *pieces)
    for offset in range(9):
        cuts = [0, *range(offset, len(text), 9), len(text)]
        spans = [text[start:stop] for start, stop in itertools.pairwise(cuts) if stop > start]
        first = len(model.tokenizer) - len(pieces)
        result = model.play([ord(s) if len(s) == 1 else first + pieces.index(s) for s in spans], tools=TOOLS)
        assert calls_of(result) == calls
        assert (result.reasoning, result.text) == (("SO", "LOOK") if before else (None, ""))


@pytest.mark.parametrize("name", OWN_FORMAT + GENERIC)
def test_whatever_the_mask_allows_is_a_call_that_fits(family, name):
    model, names = family(name, "<tool_call>", "</tool_call>"), set()
    for seed in range(12):
        result = model.ramble(seed, tools=TOOLS, tool_choice="required", reasoning_effort="none")
        assert (result.finish_reason, result.text) == ("tool_calls", "")
        for call in result.tool_calls:
            names.add(call["function"]["name"])
            validate(call["function"]["arguments"], SCHEMAS[call["function"]["name"]])
    assert names == SCHEMAS.keys()


@pytest.mark.parametrize("name", GENERIC)
def test_a_template_without_tools_gets_the_generic_form(family, name):
    model = family(name)
    prompt = model.prompt([*conversation(CALLS), {"role": "user", "content": "AND?"}], tools=TOOLS)
    assert prompt.index('"maxLength": 40') < prompt.index("WHERE?") < prompt.index('"in": [1, null]')
    assert prompt.count("<tool_response>\nFOUND\n</tool_response>") == 2
    text = 'LOOK\n<tool_call>\n{"name": "find_all", "arguments": {}}\n</tool_call>'
    result = model.play(text, tools=TOOLS)
    assert (result.text, calls_of(result)) == ("LOOK", CALLS[1:])


@pytest.mark.parametrize("name", OWN_FORMAT + GENERIC)
def test_tools_and_their_results_never_become_control_tokens(family, name):
    def controls(text):
        tools = [{"type": "function", "function": {"name": "find", "description": text}}]
        prompt = model.job(conversation([("find", {text: text})], text), tools=tools).prompt
        return [token for token in prompt if token > 256]

    model = family(name)
    assert controls("".join(CONTROL)) == controls("plain")


@pytest.mark.parametrize(
    ("name", "pieces"), [*((name, []) for name in OTHER_NOTATIONS[1:]), (GEMMA, GEMMA_MARKS)]
)
def test_other_notations_keep_to_varied_schemas(family, name, pieces):
    model = family(name, *pieces)
    for seed, schema in enumerate(VARIED.values()):
        if "$defs" not in schema and schema.get("type") != "object":
            schema = {"type": "object", "properties": {"it": schema}, "required": ["it"]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        options = {"tool_choice": tools[0], "reasoning_effort": "none", "max_tokens": 400}
        result = model.ramble(seed, tools=tools, **options)
        assert result.tool_calls or result.finish_reason == "length"
        for call in result.tool_calls:
            validate(call["function"]["arguments"], schema)


@pytest.mark.parametrize("name", OTHER_NOTATIONS)
def test_other_notations_are_read_by_the_schema(family, name):
    maybe = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    kinds = {"a": maybe, "b": maybe, "c": {"type": "boolean"}, "d": {"type": "number"}}
    kinds |= {
        "e": {"type": "array", "items": {"type": "string"}},
        "f": {"$ref": "#/$defs/inner"},
        "g": {"type": "string"},
    }
    inner = {"type": "object", "properties": {"k": {"enum": ["x", "y"]}}}
    schema = {"type": "object", "properties": kinds, "$defs": {"inner": inner}}
    arguments = {
        "a": "12",
        "b": None,
        "c": True,
        "d": -1.5,
        "e": ["p, q", "(}"],
        "f": {"k": "y"},
        "g": " two\nlines ",
    }
    model, tools = family(name), [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    result = model.play(model.written([("f", arguments)]), tools=tools, reasoning_effort="none")
    assert calls_of(result) == [("f", arguments)]


def test_granite_may_put_the_arguments_first(family):
    """As Granite 3.1 1B-A400M does, whatever its template says."""
    calls = [*CALLS, CALLS[0]]
    listed = [{"arguments": arguments, "name": name} for name, arguments in calls]
    listed[1] = dict(reversed(listed[1].items()))
    text = "<tool_call>" + json.dumps(listed, ensure_ascii=False)
    assert calls_of(family("ibm-granite-granite-3.3-2B-Instruct").play(text, tools=TOOLS)) == calls


def test_the_channels_of_gpt_oss(family):
    model, thought = family(GPT_OSS), "<|channel|>analysis<|message|>SO<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.find_all <|constrain|>json<|message|>{}"
    result = model.play(
        f"{thought}<|channel|>commentary<|message|>LOOK<|end|><|start|>assistant{call}", tools=TOOLS
    )
    assert (result.reasoning, result.text, calls_of(result)) == ("SO", "LOOK", CALLS[1:])
    assert "FOUND" in model.prompt(
        [QUESTION, result.message, {"role": "tool", "content": "FOUND"}], tools=TOOLS
    )
    result = model.play(f"{thought}<|channel|>final<|message|>7", regex="[0-9]")
    assert (result.reasoning, result.text) == ("SO", "7")


def test_the_choice_of_tools(family):
    model = family(QWEN, "<tool_call>")
    named = {"type": "function", "function": {"name": "find_all"}}
    for seed in range(6):
        assert calls_of(model.ramble(seed, tools=TOOLS, tool_choice=named)) == CALLS[1:]
        assert (
            len(model.ramble(seed, '<tool_call>{"', tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
        )
    text = model.written(CALLS[1:])
    assert model.play(text, tools=TOOLS, tool_choice="none").text == text
    assert model.job(tools=TOOLS).mask() is None  # so free text takes many steps in a call


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (QWEN, "A <tool_cal <tool> \n"),
        (QWEN, "<tool_call>!"),
        (LLAMA, '{"name": "Bo"}'),
        (LLAMA, '{"name": "fi'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(family, name, text):
    model = family(name, ">!")
    result = model.play(model.tokenizer.encode(text, add_bos=False), tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")


def test_a_call_that_is_cut_short_is_left_out(family):
    model = family(QWEN)
    tokens = model.tokens(model.written(CALLS[::-1]))
    result = model.play(tokens, tools=TOOLS, max_tokens=len(tokens) - 20)
    assert (calls_of(result), result.finish_reason) == (CALLS[1:], "length")


@pytest.mark.parametrize("name", [QWEN, LLAMA, "unsloth-mistral-Devstral-Small-2507"])
def test_with_tools_and_a_schema_the_answer_is_either(family, name):
    model, options = family(name), {"tools": TOOLS, "json_schema": SCHEMAS["find"]}
    assert calls_of(model.play(model.written(CALLS[:1]), **options)) == CALLS[:1]
    assert model.play('{"text": "<tool_call>"}', **options).text == '{"text": "<tool_call>"}'


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "name"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "odd", "parameters": {"not": {}}, "strict": True}}]}, "odd .*not"),
    ],
)
def test_bad_tools_are_refused_by_name(family, options, cause):
    with pytest.raises(UsageError, match=cause):
        family(QWEN).job(**options)


@pytest.mark.parametrize(
    ("name", "options", "text", "expected"),
    [
        (QWEN, {}, "<think>\nA\n\nB\n</think>\n\nC <think> ", ("A\n\nB", "C <think> ")),
        (QWEN, {}, " <thin", (None, " <thin")),
        (QWEN, {}, "<think>A</thi", ("A</thi", "")),
        (QWEN, {"stop": "B"}, "<think>AB</think>CBD", ("AB", "C")),
        (QWEN, {"stop": "</think>"}, "<think>A</think>C", ("A", "")),
        (QWEN, {"reasoning_effort": "none"}, "<think>A", (None, "<think>A")),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", {}, "A\n</think>\n\nC", ("A", "C")),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", {"reasoning_effort": "none"}, "C", (None, "C")),
        (GEMMA, {"reasoning_effort": "low"}, "<|channel>thought\nA\n<channel|>C", ("A", "C")),
        (GPT_OSS, {}, "<|channel|>final<|message|>C", (None, "C")),
        ("mistralai-Ministral-3-14B-Reasoning-2512", {}, "[THINK]A[/THINK]C", ("A", "C")),
    ],
)
def test_reasoning_is_kept_apart(family, name, options, text, expected):
    result = family(name).play(text, **options)
    assert (result.reasoning, result.text) == expected


def test_a_grammar_starts_after_the_reasoning(family):
    model, schema = family(QWEN, "<think>", "</think>"), SCHEMAS["find"]
    job = model.job(json_schema=schema)
    job.accept(model.tokenizer.encode("<think>", add_bos=False)[0])
    assert END not in model.allowed(job)
    for seed in range(5):
        result = model.ramble(seed, "<think>free {text</think>", json_schema=schema)
        assert result.reasoning == "free {text"
        validate(result.text, schema)
        validate(model.ramble(seed, "{", json_schema=schema).text, schema)


@pytest.mark.parametrize("vocabulary", ["llama-spm", "qwen2"])
def test_forced_text_is_exact_and_in_few_tokens_of_a_real_vocabulary(tiny_bundle, vocabulary):
    tokenizer, manifest = load(llama_cpp_source.vocabulary(vocabulary)), Bundle(tiny_bundle).manifest
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = msgspec.structs.replace(manifest.model, vocab=len(tokenizer))
    maker = JobMaker(msgspec.structs.replace(manifest, model=model), tokenizer)
    for text in (" the answer", "information</s> about <|im_end|> e\u0301 🦙\n  and more"):
        options, chat = checked_chat_options({"grammar": f"start: {json.dumps(text, ensure_ascii=False)}"})
        (job,) = maker.for_turn([QUESTION], options, chat)
        for _ in range(3):
            if not job.done:
                job.accept(int(np.unpackbits(job.mask().view(np.uint8), bitorder="little").argmax()))
        assert job.result().text == text
        assert len(job.tokens) <= len(tokenizer.encode(text, add_bos=False, special=False)) + 2


def test_forcing_passes_control_tokens_and_leaves_the_model_a_token_that_runs_on(family):
    model = family(GPT_OSS)
    job = model.job(regex="[0-9]:a[bc]")
    for token in model.tokens("<|channel|>f"):
        job.accept(token)
    assert model.tokenizer.decode(job.tokens, special=True) == "<|channel|>final<|message|>"
    job.accept(ord("1"))
    assert (job.tokens[-1], model.allowed(job)) == (ord(":"), [ord("a"), 256])  # which is "ab"


def test_a_message_that_goes_on_may_be_in_its_reasoning(family):
    messages = [QUESTION, {"role": "assistant", "content": "<think>\nSO"}]
    result = family(QWEN).play("ME</think>C", messages=messages, continue_final_message=True)
    assert (result.reasoning, result.text) == ("ME", "C")
    messages = [QUESTION, {"role": "assistant", "content": "Use <think>"}]
    assert family(QWEN).play("ME", messages=messages, continue_final_message=True).text == "ME"


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("<|im_start|>", "A<|im_start|>B", "A"),
        ("\n<|im_start|>user", "A\n<|im_start|>use\n<|im_start|>userB", "A\nuse"),
        ("<|im_start|>user", "A<|im_start|>", "A"),
        ("AB", "A<|im_start|>B", ""),
    ],
)
def test_a_stop_string_may_name_control_tokens(family, stop, text, expected):
    assert family(LLAMA).play(text, stop=stop).text == expected
