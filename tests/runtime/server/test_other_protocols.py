"""Anthropic's and Ollama's clients, and editors, against a scripted model."""

import json
import re
import time

import anthropic
import numpy as np
import ollama
import pydantic
import pytest
from hypothesis import given, settings, strategies

from tests.support.json_mutations import mutations
from tests.support.scripted_server import Script, prompts
from tests.support.serving import serving

TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}{# </think> #}
{%- for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}<|turn|>{{ '<think>' if enable_thinking }}"""
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = Script(
    TEMPLATE,
    ["<s>", "<|end|>", "<|turn|>", *FIM],
    ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    [
        ("tool:", "Wet and dry.<|end|>"),
        ("WEATHER?", f"I will look.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}<|end|>"),
        ("CITY?", '{"city": "Oslo"}<|end|>'),
        ("<|fim_middle|>", "a + b<|file_sep|>"),
        ("<think>", "Hm.</think>Hello there.<|end|>"),
        ("", "Hello there.<|end|>"),
    ],
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "W", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "weather", "description": "W", "parameters": SCHEMA}}
CLAUDE = {"model": "any", "max_tokens": 200}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


class Place(pydantic.BaseModel):
    city: str


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def server(windowed_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocols")
    with serving(
        [f"local={windowed_bundle}"], folder, "--max-body", "20000", key="k", script=SCRIPT
    ) as running:
        running.last_prompt = lambda: prompts(folder)[-1]
        yield running


def message(server, stream, **fields):
    if not stream:
        return server.anthropic.messages.create(**CLAUDE | fields)
    with server.anthropic.messages.stream(**CLAUDE | fields) as events:
        return events.get_final_message()


def chat(server, stream, messages, **fields):
    """The last chunk, with the whole message."""
    reply = server.ollama.chat("any", messages, stream=stream, **fields)
    chunks = list(reply) if stream else [reply]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    last, pieces = chunks[-1], [chunk.message for chunk in chunks]
    last.message = ollama.Message(
        role="assistant",
        content="".join(piece.content for piece in pieces),
        thinking="".join(piece.thinking or "" for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls or ()],
    )
    return last


@pytest.mark.parametrize("stream", [False, True])
class TestAnthropic:
    def test_a_chat_with_system_blocks_and_thinking(self, server, stream):
        asked = {"messages": user("HI"), "thinking": {"type": "adaptive"}}
        asked["system"] = [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in "AB"]
        reply = message(server, stream, **asked)
        assert server.last_prompt() == "<|turn|>system:A\n\nB<|end|><|turn|>user:HI<|end|><|turn|><think>"
        assert (reply.content[0].thinking, reply.content[1].text) == ("Hm.", "Hello there.")
        assert (reply.model, reply.stop_reason, reply.usage.output_tokens) == ("local", "end_turn", 16)
        counted = server.anthropic.messages.count_tokens(model="any", **asked).input_tokens
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted == 24

    def test_a_tool_round_trip(self, server, stream):
        first = message(server, stream, messages=user("WEATHER?"), tools=[TOOL])
        text, *calls = first.content
        assert (text.text, first.stop_reason) == ("I will look.", "tool_use")
        assert [(call.name, call.input["city"]) for call in calls] == [
            ("weather", "Oslo"),
            ("weather", "Lima"),
        ]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": c.input["city"]} for c in calls]
        said = [{"role": "assistant", "content": first.content}, *user(results[::-1])]
        second = message(server, stream, messages=user("WEATHER?") + said, tools=[TOOL])
        assert (second.content[0].text, second.stop_reason) == ("Wet and dry.", "end_turn")
        assert server.last_prompt().endswith("<|turn|>tool:Oslo<|end|><|turn|>tool:Lima<|end|><|turn|>")

    def test_how_an_answer_ends(self, server, stream):
        reply = message(server, stream, messages=user("HI"), stop_sequences=["x", "there"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
            "Hello ",
            "stop_sequence",
            "there",
        )
        reply = message(server, stream, messages=user("HI"), max_tokens=2)
        assert (reply.content[0].text, reply.stop_reason) == ("He", "max_tokens")


def test_anthropics_structured_answer_and_prefill(server):
    assert (
        server.anthropic.messages.parse(
            messages=user("CITY?"), output_format=Place, **CLAUDE
        ).parsed_output.city
        == "Oslo"
    )
    with pytest.raises(anthropic.BadRequestError, match="left the script"):  # so the schema binds
        server.anthropic.messages.parse(messages=user("HI"), output_format=Place, **CLAUDE)
    message(server, False, messages=[*user("HI"), {"role": "assistant", "content": "So"}])
    assert server.last_prompt().endswith("assistant:So")


def test_an_agents_later_turn_reuses_its_prefix(server):
    """Though its billing line changes, and a system message comes late."""

    def usage(mark, messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1.7; cc_entrypoint=cli; cch={mark};"
        system = [{"type": "text", "text": text} for text in (billing, "RULES " * 200)]
        return message(server, True, system=system, messages=messages).usage

    usage("aaaaa", user("HI"))
    later = [{"role": "assistant", "content": "Hello there."}, {"role": "system", "content": "LATE"}]
    second = usage("bbbbb", user("HI") + later + user("AND?"))
    assert second.cache_read_input_tokens > 20 * second.input_tokens
    assert server.last_prompt().startswith("<|turn|>system:RULES")
    assert server.last_prompt().endswith("system:LATE<|end|><|turn|>user:AND?<|end|><|turn|>")


def test_anthropics_errors_and_models(server):
    for fields, words in [
        ({"messages": user([IMAGE])}, "has an image"),
        (
            {"messages": user([{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}])},
            "has an image",
        ),
        ({"messages": user("A"), "stop_sequences": [""]}, "`stop_sequences"),
        ({"messages": user("A"), "tools": [{"type": "bash_20250124", "name": "bash"}]}, "cannot run"),
        ({"messages": user("A" * 9001)}, "prompt is too long"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=words) as caught:
            message(server, True, **fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
    assert server.anthropic.messages.count_tokens(model="any", messages=user("A" * 9001)).input_tokens > 9001
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="wrong").messages.create(messages=user("A"), **CLAUDE)
    assert [card.display_name for card in server.anthropic.models.list()] == ["local"]


@pytest.mark.parametrize("stream", [False, True])
class TestOllama:
    def test_a_chat_with_thinking_and_options(self, server, stream):
        reply = chat(server, stream, user("HI"), think=True, options={"num_ctx": 4096, "num_predict": -2})
        assert (reply.message.thinking, reply.message.content) == ("Hm.", "Hello there.")
        assert (reply.model, reply.done_reason, reply.prompt_eval_count, reply.eval_count) == (
            "local",
            "stop",
            11,
            16,
        )
        reply = chat(server, stream, user("HI"), options={"num_predict": 2, "repeat_last_n": 8})
        assert (reply.message.content, reply.done_reason) == ("He", "length")
        assert chat(server, stream, user("HI"), options={"stop": [" "]}).message.content == "Hello"

    def test_a_tool_round_trip(self, server, stream):
        said = chat(server, stream, user("WEATHER?"), tools=[FUNCTION]).message
        assert [call.function.arguments for call in said.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
        results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("wet", "dry")]
        reply = chat(server, stream, [*user("WEATHER?"), said, *results], tools=[FUNCTION])
        assert reply.message.content == "Wet and dry."
        assert server.last_prompt().endswith(
            "</tool_call><|end|><|turn|>tool:wet<|end|><|turn|>tool:dry<|end|><|turn|>"
        )

    def test_a_structured_answer(self, server, stream):
        for format in ("json", Place.model_json_schema()):
            assert json.loads(chat(server, stream, user("CITY?"), format=format).message.content) == {
                "city": "Oslo"
            }
            with pytest.raises(ollama.ResponseError, match="left the script"):
                chat(server, stream, user("HI"), format=format)


def test_ollamas_generate(server):
    for fields, prompt in [
        ({"system": "S"}, "<|turn|>system:S<|end|><|turn|>user:HI<|end|><|turn|>"),
        ({"raw": True}, "HI"),
    ]:
        assert (
            "".join(c.response for c in server.ollama.generate("any", "HI", stream=True, **fields))
            == "Hello there."
        )
        assert server.last_prompt() == prompt
    for call, words in [
        (lambda: server.ollama.generate("any", "HI", images=[b"0"]), "has an image"),
        (lambda: server.ollama.chat("any", [{"role": "user", "images": [b"0"]}]), "has an image"),
        (lambda: server.ollama.generate("any", "HI", options={"repeat_penalty": -1}), "`repeat_penalty`"),
        (lambda: server.ollama.generate("any", "HI", keep_alive="soon"), "`keep_alive`"),
        (lambda: server.ollama.pull("other"), "kilnlm pull"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words):
            call()


def test_ollamas_embeddings_and_descriptions(server):
    expected = [item.embedding for item in server.client.embeddings.create(model="", input=["A", "BC"]).data]
    np.testing.assert_allclose(server.ollama.embed("any", ["A", "BC"]).embeddings, expected, atol=1e-6)
    np.testing.assert_allclose(server.ollama.embeddings("any", "A").embedding, expected[0], atol=1e-6)
    (listed,), (running,), shown = (
        server.ollama.list().models,
        server.ollama.ps().models,
        server.ollama.show("local"),
    )
    assert (listed.model, listed.details.family, running.name, running.context_length) == (
        "local",
        "gemma3",
        "local",
        9000,
    )
    assert (shown.template, shown.modelinfo["gemma3.context_length"]) == (TEMPLATE, 9000)
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]


def test_filling_in_the_middle(server):
    before, after = "<|fim_middle|>f(", ")"
    expected = f"<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>"
    reply = server.http.post("/v1/completions", json={"prompt": before, "suffix": after}).json()
    assert (reply["choices"][0]["text"], server.last_prompt()) == ("a + b", expected)
    assert reply["usage"]["prompt_tokens"] == 3 + len(before + after)  # a mark in the text stays text
    assert (server.ollama.generate("any", before, after).response, server.last_prompt()) == (
        "a + b",
        expected,
    )
    # As llama.vim sends it.
    body = {"input_prefix": before[:-1], "prompt": "(", "input_suffix": after, "n_predict": 9, "n_indent": 4}
    body |= {"input_extra": [{"filename": "x.py", "text": "X", "time": 1}], "t_max_predict_ms": 500}
    body |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
    reply = server.http.post("/infill", json=body | {"response_fields": ["content", "timings/predicted_n"]})
    assert reply.json() == {"content": "a + b", "timings/predicted_n": 5}
    assert (
        server.last_prompt() == f"<|repo_name|>myproject\n<|file_sep|>x.py\nX<|file_sep|>filename\n{expected}"
    )
    lines = server.http.post("/infill", json=body | {"stream": True}).text.split("data: ")[1:]
    *pieces, last = map(json.loads, lines)
    assert ("".join(piece["content"] for piece in pieces), last["stop_type"]) == ("a + b", "eos")


def test_llama_servers_other_routes(server):
    prompt = server.http.post("/apply-template", json={"messages": user("HI")}).json()["prompt"]
    assert prompt == "<|turn|>user:HI<|end|><|turn|>"
    assert server.http.post("/completion", json={"prompt": prompt}).json()["content"] == "Hello there."
    props = server.http.get("/props").json()
    assert (props["chat_template"], props["default_generation_settings"]["n_ctx"]) == (TEMPLATE, 9000)


BLOCKS = [
    {"type": "thinking", "thinking": "T"},
    {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
]
SOUND = {
    "/v1/messages": {
        "system": [{"type": "text", "text": "S"}],
        "messages": [*user("A"), {"role": "assistant", "content": BLOCKS}, *user([{"type": "tool_result"}])],
        "tools": [TOOL],
        "tool_choice": {"type": "auto"},
        "metadata": {"user_id": "me"},
    },
    "/v1/messages/count_tokens": {"messages": user("A"), "thinking": {"type": "enabled"}},
    "/api/chat": {
        "messages": [*user("A"), {"role": "assistant", "tool_calls": [FUNCTION]}, {"role": "tool"}],
        "options": {"num_predict": 3, "stop": ["x"]},
        "think": "low",
    },
    "/api/generate": {"prompt": "A", "suffix": "B", "keep_alive": "1h30m", "logprobs": True},
    "/api/embed": {"input": ["A"], "dimensions": 2},
    "/api/embeddings": {"prompt": "A"},
    "/api/show": {"model": "local"},
    "/infill": {"input_prefix": "A", "input_suffix": "B", "input_extra": [{"text": "C"}]},
    "/completion": {"prompt": [1, 2]},
    "/apply-template": {"messages": user("A"), "tools": [FUNCTION]},
}


@pytest.mark.parametrize("route", SOUND)
@settings(max_examples=20)
@given(data=strategies.data())
def test_a_damaged_body_is_answered_or_refused(server, route, data):
    reply = server.http.post(route, content=data.draw(mutations(SOUND[route])))
    assert reply.status_code in (200, 400), reply.text


@pytest.mark.parametrize("route", [*SOUND, "/api/tags", "/api/ps", "/api/version", "/props"])
def test_every_route_is_guarded(server, route):
    def status(body=None, **headers):
        method, body = ("POST", body or SOUND[route]) if route in SOUND else ("GET", None)
        return server.http.request(method, route, json=body, headers=headers).status_code

    assert (status(), status(Authorization=""), status(Origin="http://localhost:1")) == (200, 401, 403)
    assert route not in SOUND or status({"prompt": "A" * 20000}) == 413


@pytest.mark.parametrize("route", ["/v1/messages", "/api/chat", "/api/generate", "/infill"])
def test_each_credential_has_a_cache_of_its_own(server, route):
    def cached(key, **fields):
        """Not every protocol tells, but the log does."""
        start, deadline = server.log.stat().st_size, time.monotonic() + 10
        server.http.post(route, json=SOUND[route] | fields, headers={"X-Api-Key": key + route})
        while not (line := re.search(rf"{route} 200 .* cached_tokens=(\d+)", server.log.read_text()[start:])):
            assert time.monotonic() < deadline
        return int(line[1])

    assert cached("first") == cached("second") == cached("second", metadata={"user_id": "you"}) == 0
    assert cached("second") > 0
