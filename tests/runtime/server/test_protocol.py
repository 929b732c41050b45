"""What lies beyond one plain answer, through OpenAI's client and its own types."""

import json
import time
from collections import defaultdict

import numpy as np
import openai
import pytest
from hypothesis import given, settings, strategies
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from kilnlm_runtime.model import Model
from tests.support.json_mutations import mutations
from tests.support.schemas import validate
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # of `completions.create`

# It lists tools, writes calls and opens reasoning, in few enough bytes for the tiny context.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}{# </think> #}
{% for message in messages %}{{ '|' + message.content }}{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}{% endfor %}{% endfor %}{{ '<think>' if enable_thinking else '|' }}"""
MESSAGES = [{"role": "user", "content": "HELLO"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
SCHEMA = {"type": "object", "properties": {"x": {"enum": ["é", "}"]}}, "required": ["x"]}
FUNCTION = {"name": "f", "description": "F", "parameters": SCHEMA}
# A new line starts another call, and the limit falls before the third's name.
TWO_CALLS = {"tool_choice": "required", "extra_body": {"logit_bias": {"10": 100}, "max_tokens": 150}}
AT_ONCE = {"123": 100, "125": 100}  # the braces, so that no reasoning comes first
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def server(tiny_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    (folder / "template").write_text(TEMPLATE)
    options = ["--chat-template", folder / "template", "--cors", f"{ORIGIN}/", "--slots", "3"]
    with serving(tiny_bundle, folder, *options) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return Model(tiny_bundle, threads=1)


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_choices(server, model, stream):
    options, usage = {"max_tokens": 6, "temperature": 1}, {"stream_options": {"include_usage": True}}
    reply = server.client.completions.create(
        model="tiny", prompt=["HELLO", "AB"], n=3, seed=7, stream=stream, **options, **usage
    )
    chunks, texts = list(reply) if stream else [reply], [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == [model.generate(p, seed=s, **options).text for p in ("HELLO", "AB") for s in (7, 8, 9)]
    assert chunks[-1].usage.prompt_tokens == 7


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_and_even_an_end_token(server, model, stream, max_tokens):
    options = {"max_tokens": max_tokens, "logit_bias": {"257": 100}, "stream": stream}
    reply = server.client.completions.create(model="tiny", prompt="HELLO", echo=True, logprobs=1, **options)
    choice = (next(iter(list(reply))) if stream else reply).choices[0]
    logits, tokens = model.logits(list(b"HELLO")), [*b"ELLO", 257][: 4 + max_tokens]
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(len(tokens)), tokens]
    assert (choice.text, choice.logprobs.text_offset) == ("HELLO", list(range(5 + max_tokens)))
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)


def test_response_formats(server):
    def answer(format, **options):
        reply = server.client.chat.completions.create(
            model="", messages=MESSAGES, response_format=format, **options
        )
        return reply.choices[0].message.content

    validate(
        answer({"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}, logit_bias=AT_ONCE),
        SCHEMA,
    )
    assert json.loads(answer({"type": "json_object"}, logit_bias=AT_ONCE)) == {}


def test_parallel_calls_stream_as_they_come_whole(server):
    options = {
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": FUNCTION}],
        **GREEDY,
        **TWO_CALLS,
    }
    raw = server.client.chat.completions.with_raw_response.create(**options)
    whole = ChatCompletion.model_validate_json(raw.text, strict=True).choices[0].message
    streamed = defaultdict(str)
    for chunk in server.client.chat.completions.create(stream=True, **options):
        for call in chunk.choices[0].delta.tool_calls or ():
            streamed[call.index] += (call.function.name or "") + call.function.arguments
    assert (whole.content, len(whole.tool_calls)) == (None, 2)
    for index, call in enumerate(whole.tool_calls):
        validate(call.function.arguments, SCHEMA)
        assert streamed[index] == f"f{call.function.arguments}"


def test_reasoning_comes_apart(server):
    options = {"messages": MESSAGES, "reasoning_effort": "low", "max_tokens": 5, "logit_bias": {"65": 100}}
    reply = server.client.chat.completions.create(**options, **GREEDY)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("AAAAA", "")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    chunks = server.client.chat.completions.create(stream=True, **options, **GREEDY)
    assert "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks) == "AAAAA"


def test_a_final_message_goes_on(server, model):
    body = {"messages": [*MESSAGES, {"role": "assistant", "content": "SO"}], "continue_final_message": True}
    body |= {"add_generation_prompt": False, "temperature": 0, "n_predict": 8, "ignore_eos": True}
    body |= {"cache_prompt": True, "prompt_cache_options": {"mode": "implicit"}, "seed": -1, "mirostat": 0}
    (choice,) = server.http.post("/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == model.generate("|HELLO|SO", 8, ignore_eos=True).text


@pytest.mark.parametrize(
    ("options", "types", "status"),
    [
        (
            {
                "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
                "extra_body": {"logit_bias": AT_ONCE},
            },
            ["message"],
            "completed",
        ),
        ({"reasoning": {"effort": "high"}, "max_output_tokens": 9}, ["reasoning"], "incomplete"),
        ({"tools": [{"type": "function", **FUNCTION}], **TWO_CALLS}, ["function_call"] * 2, "incomplete"),
    ],
    ids=["text", "reasoning", "calls"],
)
def test_responses_whole_and_streamed(server, options, types, status):
    options = {"input": "HELLO", "instructions": "BE", "store": False, **GREEDY, **options}
    whole = Response.model_validate_json(server.client.responses.with_raw_response.create(**options).text)
    assert ([item.type for item in whole.output], whole.status) == (types, status)
    events = list(server.client.responses.create(stream=True, **options))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    texts = [
        item.arguments if item.type == "function_call" else item.content[0].text for item in whole.output
    ]
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == "".join(texts)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[
        -1
    ].response.output


def test_responses_are_not_stored(server):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        server.client.responses.create(model="tiny", input="A", previous_response_id="resp_1")


@pytest.mark.parametrize("format", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings(server, model, format):
    texts, expected = ["A", "HELLO"] * 4, model.embed(["A", "HELLO"] * 4)
    reply = server.client.embeddings.create(model="tiny", input=texts, encoding_format=format)
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    assert reply.usage.prompt_tokens == 24
    (item,) = server.client.embeddings.create(model="tiny", input=[65], dimensions=8).data
    np.testing.assert_allclose(item.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


def test_tokenize_and_detokenize(server):
    text, ids = "é<|im_end|>", [195, 169, 257]
    for field in ("content", "prompt"):
        assert server.http.post("/tokenize", json={field: text}).json()["tokens"] == ids
        assert server.http.post("/detokenize", json={"tokens": ids}).json()[field] == text
    pieces = server.http.post("/tokenize", json={"content": text, "with_pieces": True}).json()["tokens"]
    assert [each["piece"] for each in pieces] == [[195], [169], "<|im_end|>"]
    assert server.http.post("/detokenize", json={"tokens": [300]}).status_code == 400


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
NESTED = {
    "$defs": {"d": SCHEMA},
    "properties": {"a": {"items": {"$ref": "#/$defs/d"}}, "b": {"anyOf": [SCHEMA]}},
}
SOUND = {
    "chat/completions": {
        "messages": [
            *MESSAGES,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": NESTED}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": NESTED}},
        "stop_token_ids": [1],
    },
    "completions": {"prompt": [[1], "A"], "n": 2, "echo": True, "logprobs": 1, "grammar": 'root ::= "a"'},
    "responses": {
        "input": [*MESSAGES, {"type": "function_call", "name": "f"}, {"type": "function_call_output"}],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_object"}},
    },
    "embeddings": {"input": [[1], "A"], "dimensions": 3},
    "tokenize": {"content": "A", "with_pieces": True},
    "detokenize": {"tokens": [1, 2]},
}


@pytest.mark.parametrize("route", SOUND)
@settings(max_examples=60)
@given(data=strategies.data())
def test_a_damaged_body_is_answered_or_refused(server, route, data):
    sound = SOUND[route] | ({"max_tokens": 3} if route.endswith(("completions", "responses")) else {})
    reply = server.http.post(f"/v1/{route}", content=data.draw(mutations(sound)))
    assert reply.status_code in (200, 400), reply.text


def test_only_the_named_origin_may_call(server):
    for origin, allowed in ((ORIGIN, ORIGIN), ("http://localhost:3001", None)):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for reply in (
            server.http.options("/v1/completions", headers={"Origin": origin} | asking),
            server.http.post("/v1/completions", headers={"Origin": origin}),
        ):
            assert reply.headers.get("Access-Control-Allow-Origin") == allowed


def test_metrics_and_the_log_count_a_request_without_its_text(server):
    def metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = metrics()
    server.http.get("/v1/models/SECRET"), server.http.get("/SECRET")
    list(server.client.completions.create(prompt="SECRET" * 3, max_tokens=13, stream=True, **GREEDY))
    deadline = time.monotonic() + 10
    while "prompt_tokens=18 " not in (log := server.log.read_text()):
        assert time.monotonic() < deadline
    grown = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert grown["kilnlm_requests_total", "/v1/completions", "200"] == 1
    assert (grown["kilnlm_tokens_total", "prompt"], grown["kilnlm_tokens_total", "completion"]) == (18, 13)
    assert grown["kilnlm_first_token_seconds_count",] == 1
    assert "SECRET" not in log + str(grown)
