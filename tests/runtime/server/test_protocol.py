"""What lies beyond one plain answer, through OpenAI's client and its own types."""

import json
import time
from collections import defaultdict
from functools import partial

import numpy as np
import openai
import pytest
from hypothesis import given, settings, strategies
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from kilnlm_runtime.model import Model
from kilnlm_runtime.server.stored import STORED_BYTES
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
SAYS_A = {"model": "tiny", "extra_body": {"logit_bias": {"65": 100}}}
SCHEMA = {"type": "object", "properties": {"x": {"enum": ["é", "}"]}}, "required": ["x"]}
FUNCTION = {"name": "f", "description": "F", "parameters": SCHEMA}
# With no white space and no end token, call follows call. The limit falls before the third's name.
_TERSE = dict.fromkeys(["9", "10", "13", "32", "257"], -100)
TWO_CALLS = {"tool_choice": "required", "extra_body": {"logit_bias": _TERSE, "max_tokens": 125}}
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


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
@pytest.mark.parametrize(
    "keyword", [{"propertyNames": {"maxLength": 1}}, {"not": {"required": ["y"]}}], ids=str
)
def test_only_a_strict_format_is_refused_for_what_cannot_be_enforced(server, route, keyword):
    def post(**strict):
        named, kind = {"name": "x", "schema": SCHEMA | keyword, **strict}, {"type": "json_schema"}
        chat = {"messages": MESSAGES, "response_format": kind | {"json_schema": named}}
        body = {"input": MESSAGES, "text": {"format": kind | named}} if route == "responses" else chat
        return server.http.post(f"/v1/{route}", json=body | {"logit_bias": AT_ONCE}).json()

    assert next(iter(keyword)) in post(strict=True)["error"]["message"]
    reply = post()
    if route == "responses":
        validate(reply["output"][0]["content"][0]["text"], SCHEMA)
    else:
        validate(reply["choices"][0]["message"]["content"], SCHEMA)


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


def prompt_tokens(response):
    return response.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_stands_for_its_conversation(server, stream):
    create = partial(server.client.responses.create, max_output_tokens=4, **SAYS_A)
    first = create(input="HELLO", instructions="FORGOTTEN", stream=stream)
    first = list(first)[-1].response if stream else first
    assert server.client.responses.retrieve(first.id).to_dict() == first.to_dict()
    second = create(input="WHY", previous_response_id=first.id)
    assert (second.previous_response_id, prompt_tokens(second)) == (first.id, len("|HELLO|AAAA|WHY|"))
    assert prompt_tokens(create(input="SO", previous_response_id=second.id)) == len(
        "|HELLO|AAAA|WHY|AAAA|SO|"
    )
    for reference in ({"type": "item_reference"}, {}):
        named = create(input=[*MESSAGES, reference | {"id": first.output[0].id}, *MESSAGES])
        assert prompt_tokens(named) == len("|HELLO|AAAA|HELLO|")


def test_only_its_credential_can_name_a_response_and_only_while_it_is_stored(server):
    def assert_unknown(client, response):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(response.id)
        with pytest.raises(openai.BadRequestError, check=lambda e: e.code == "previous_response_not_found"):
            client.responses.create(input="A", previous_response_id=response.id)
        with pytest.raises(openai.BadRequestError, match="Send the whole conversation"):
            client.responses.create(input=[{"type": "item_reference", "id": response.output[0].id}])

    create = partial(server.client.responses.create, input="A", max_output_tokens=1, **SAYS_A)
    assert_unknown(server.client, create(store=False))
    assert_unknown(server.client.with_options(api_key="another"), stored := create())
    server.client.responses.delete(stored.id)
    assert_unknown(server.client, stored)


def test_the_store_is_bounded_and_so_is_what_a_request_names(server):
    create = partial(server.client.responses.create, max_output_tokens=1, **SAYS_A)
    heavy = [{"role": "user", "content": "A", "padding": "." * (1 << 20)}]
    ids = [create(input=heavy).id for _ in range(STORED_BYTES >> 20)]
    assert [server.http.get(f"/v1/responses/{id}").status_code for id in (ids[0], ids[1])] == [404, 200]
    with pytest.raises(openai.APIStatusError, check=lambda error: error.status_code == 413):
        create(input=heavy, previous_response_id=ids[-1])


def test_a_chat_completion_is_stored_on_request(server):
    create = partial(server.client.chat.completions.create, messages=MESSAGES, max_tokens=3, **SAYS_A)
    id = list(create(store=True, stream=True))[-1].id
    assert server.client.chat.completions.retrieve(id).choices[0].message.content == "AAA"
    assert server.client.chat.completions.delete(id).deleted
    for gone in (id, create().id):
        assert server.http.get(f"/v1/chat/completions/{gone}").status_code == 404


@pytest.mark.parametrize("custom", [False, True])
def test_a_call_comes_back_as_the_kind_of_tool_that_was_offered(server, custom):
    tool = {"type": "custom", "name": "f"} if custom else {"type": "function", **FUNCTION}
    tools = [{"type": "namespace", "name": "n", "description": "N", "tools": [tool]}, {"type": "web_search"}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "model": "tiny"}
    options |= {"temperature": 0, "text": {"verbosity": "low"}, "extra_body": {"logit_bias": {"34": 100}}}
    events = list(server.client.responses.create(input="A", stream=True, **options))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    (call,) = events[-1].response.output
    assert (call.type, call.namespace, call.name) == (
        f"{'custom_tool' if custom else 'function'}_call",
        "n",
        "f",
    )
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == (call.input if custom else call.arguments)
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "R"}
    sequel = server.client.responses.create(
        input=[result], previous_response_id=events[-1].response.id, **options
    )
    assert prompt_tokens(sequel) > prompt_tokens(events[-1].response) + len('<tool_call>{"name": "n__f"}')


def test_tools_can_be_narrowed_and_one_that_the_server_would_run_is_refused(server):
    tools = [{"type": "function", "name": name} for name in "fgh"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:2]}
    options = {"input": "A", "parallel_tool_calls": False, **GREEDY}
    assert server.client.responses.create(tools=tools, tool_choice=choice, **options).output[-1].name == "g"
    with pytest.raises(openai.BadRequestError, match="'file_search', which this server cannot run"):
        server.client.responses.create(tools=[{"type": "file_search", "vector_store_ids": []}], **options)


@pytest.mark.parametrize(
    ("asked", "reasons"),
    [({"effort": "low"}, True), ({"enabled": True}, True), (True, True), ({"enabled": False}, False)],
)
def test_reasoning_as_other_servers_ask_for_it(server, asked, reasons):
    body = {"messages": MESSAGES, "reasoning": asked, "max_tokens": 2, "logit_bias": {"65": 100}}
    message = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert message["reasoning_content" if reasons else "content"] == "AA"


def test_any_depth_of_nesting_is_answered_or_refused(server):
    for depth in range(900, 1010, 3):
        tool = '{"type": "web_search", "filters": ' + "[" * depth + "]" * depth + "}"
        body = '{"input": "A", "max_output_tokens": 1, "tools": [' + tool + "]}"
        assert server.http.post("/v1/responses", content=body).status_code in (200, 400)


@pytest.mark.parametrize("format", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings(server, model, format):
    texts, expected = ["A", "HELLO"] * 4, model.embed(["A", "HELLO"] * 4)
    reply = server.client.embeddings.create(model="tiny", input=texts, encoding_format=format)
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    assert reply.usage.prompt_tokens == 24
    own = {"dimensions": 8, "extra_body": {"model_token_ids": True}}
    (item,) = server.client.embeddings.create(model="tiny", input=[65], **own).data
    np.testing.assert_allclose(item.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


@pytest.mark.parametrize("ids", [[65], [[65]], ["A", [65]]], ids=str)
def test_embeddings_refuse_ids_of_an_unknown_tokenizer(server, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        server.client.embeddings.create(model="tiny", input=ids)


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
        "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}, {"type": "custom", "name": "c"}],
        "tool_choice": {"type": "custom", "name": "c"},
        "text": {"format": {"type": "json_object"}},
    },
    "embeddings": {"input": [[1], "A"], "dimensions": 3, "model_token_ids": True},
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


@pytest.mark.parametrize("origin", [ORIGIN, "http://localhost:3001", f"{ORIGIN}.example", "null", ""])
def test_only_the_named_origin_may_call(server, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    plain = {"Origin": origin, "Content-Type": "text/plain"}  # a browser sends this without asking
    for reply in (
        server.http.options("/v1/completions", headers={"Origin": origin} | asking),
        server.http.post("/v1/completions", headers=plain, content='{"prompt": "A"}'),
    ):
        expected = (200, ORIGIN) if origin == ORIGIN else (403, None)
        assert (reply.status_code, reply.headers.get("Access-Control-Allow-Origin")) == expected


def test_metrics_and_the_log_count_a_request_without_its_text(server):
    def metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = metrics()
    server.http.get("/v1/models/SECRET"), server.http.get("/SECRET")
    list(server.client.completions.create(prompt="SECRET" * 3, max_tokens=13, stream=True, **GREEDY))
    deadline = time.monotonic() + 10
    while "prompt_tokens=18 cached_tokens=0 completion_tokens=13 " not in (log := server.log.read_text()):
        assert time.monotonic() < deadline
    grown = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert grown["kilnlm_requests_total", "/v1/completions", "200"] == 1
    assert (grown["kilnlm_tokens_total", "prompt"], grown["kilnlm_tokens_total", "completion"]) == (18, 13)
    assert grown["kilnlm_first_token_seconds_count",] == 1
    assert "SECRET" not in log + str(grown)
