import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from starlette.datastructures import Headers

import kilnlm
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.callers import Access
from kilnlm_runtime.server.refusals import Refusal
from tests.support.serving import serving
from tests.support.tiny_models import TEXT, write_tiny

# The client marks `completions.create` so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "HELLO"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
ONE_OF_EACH = {
    "chat/completions": {"messages": MESSAGES},
    "responses": {"input": MESSAGES},
    "completions": {"prompt": "HELLO"},
}
ENDLESS = {"prompt": "A", "max_tokens": 250, "ignore_eos": True}  # 25 s on the slowed server


@pytest.fixture(scope="module")
def server(tiny_bundle, tmp_path_factory):
    with serving(tiny_bundle, tmp_path_factory.mktemp("server"), "--max-body", "20000") as running:
        yield running


@pytest.fixture(scope="module")
def slow(tiny_bundle, tmp_path_factory):
    options = ["--slots", "2", "--queue", "1"]
    with serving(
        tiny_bundle, tmp_path_factory.mktemp("slow"), *options, key="secret", slowed=True
    ) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return Model(tiny_bundle, threads=1)


def test_models(server):
    assert [card.id for card in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
        server.client.models.retrieve("other")


@pytest.mark.parametrize("prompt", ["HELLO", ["HELLO"], list(b"HELLO"), [list(b"HELLO")]], ids=str)
def test_completion(server, model, prompt):
    reply = server.client.completions.create(prompt=prompt, **GREEDY)
    assert reply.choices[0].text == model.generate("HELLO", 16, ignore_eos=True).text
    assert (reply.object, reply.choices[0].finish_reason) == ("text_completion", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 16, 21)


def test_a_streamed_completion_ends_on_a_stop_string(server, model):
    text = model.generate("HELLO", 40, ignore_eos=True).text
    stop = text[15:21]
    chunks = list(
        server.client.completions.create(prompt="HELLO", max_tokens=40, stop=stop, stream=True, **GREEDY)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_chat_follows_the_schema_and_reuses_its_prefix(server, model):
    expected = model.chat(MESSAGES, 10, ignore_eos=True, logprobs=2)
    parts = [{"role": "user", "content": [{"type": "text", "text": "HEL"}, {"type": "text", "text": "LO"}]}]
    for messages in (MESSAGES, parts):
        raw = server.client.chat.completions.with_raw_response.create(
            messages=messages,
            max_completion_tokens=10,
            logprobs=True,
            top_logprobs=2,
            n=1,
            user="me",
            **GREEDY,
        )
        reply = ChatCompletion.model_validate_json(raw.text, strict=True)
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        for entry, wanted in zip(choice.logprobs.content, expected.logprobs, strict=True):
            assert bytes(entry.bytes) == model.tokenizer.token_bytes(wanted.token, special=True)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
                [v for _, v in wanted.top], abs=1e-4
            )
    new = reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
    assert new == len(model.tokenizer.encode("assistant\n", add_bos=False))


def cached_tokens(server, route, body, headers=None):
    body = body | {"max_tokens": 1, "ignore_eos": True}
    usage = server.http.post(f"/v1/{route}", json=body, headers=headers).json()["usage"]
    return usage["input_tokens_details" if route == "responses" else "prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", ONE_OF_EACH)
def test_each_credential_and_name_has_a_cache_of_its_own(server, route):
    body = ONE_OF_EACH[route] if route != "completions" else {"prompt": "HELLO<|im_end|>AGAIN"}
    callers = [({name: route}, {}) for name in ("cache_salt", "user", "safety_identifier")]
    callers += [({}, {name: f"Bearer {route}"}) for name in ("Authorization", "X-Api-Key", "Api-Key")]
    for fields, headers in [({"user": f"first of {route}"}, {}), *callers]:
        first, second = (cached_tokens(server, route, body | fields, headers) for _ in range(2))
        assert first == 0 < second


def test_cached_tokens_give_no_secret_away_digit_by_digit(server):
    """Even to a client with the same key, who knows the digits before."""
    code, opening = "4721", "<|im_start|>user\nTHE CODE IS "

    def chat(text):
        return cached_tokens(server, "chat/completions", {"messages": [{"role": "user", "content": text}]})

    chat(f"THE CODE IS {code}. KEEP IT.")
    for known in (code[:length] for length in range(len(code))):
        guesses = [known + digit for digit in "0123456789"]
        assert len({chat(f"THE CODE IS {guess}") for guess in guesses}) == 1
        for ending in ("?", "", "!"):  # with none, an answer ends in the midst of the secret
            bodies = ({"prompt": opening + guess + ending} for guess in guesses)
            assert len({cached_tokens(server, "completions", body) for body in bodies}) == 1
    assert chat(f"THE CODE IS {code}. KEEP IT.") > len(f"THE CODE IS {code}")  # it was there to be found


def test_streamed_chat(server, model):
    options = {"max_tokens": 30, "stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, last = server.client.chat.completions.create(messages=MESSAGES, **options, **GREEDY)
    choices = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert "".join(c.delta.content or "" for c in choices) == model.chat(MESSAGES, 30, ignore_eos=True).text
    assert sum(len(choice.logprobs.content) for choice in choices if choice.logprobs) == 30
    assert (last.choices, last.usage.completion_tokens) == ([], 30)
    assert server.http.post("/v1/completions", json={"prompt": "A", "stream": True}).text.endswith(
        "[DONE]\n\n"
    )


def test_sampling_options_reach_the_sampler(server, model):
    options = {"max_tokens": 12, "seed": 5, "top_p": 0.8, "frequency_penalty": 0.5, "logprobs": 1}
    (choice,) = server.client.completions.create(model="tiny", prompt="A", **options).choices
    expected = model.generate("A", temperature=1.0, **options)
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs == pytest.approx([e.logprob for e in expected.logprobs], abs=1e-4)
    (choice,) = server.client.completions.create(model="tiny", prompt="A", logit_bias={"257": 100}).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_the_fields_of_llama_cpps_clients(server, model):
    body = {"max_tokens": -1, "n_keep": -1, "n_probs": 3, "logit_bias": [], "ignore_eos": True, "seed": 1}
    body |= {"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "top_n_sigma": -1}
    body |= {"samplers": ["dry", "top_k", "temperature"], "top_k": 5, "top_p": 0.01, "repeat_penalty": 9}
    (choice,) = server.http.post("/v1/completions", json=body | {"prompt": "A" * 200}).json()["choices"]
    assert choice["text"] == model.generate("A" * 200, None, None, True, temperature=1, top_k=5, seed=1).text
    (choice,) = server.http.post("/v1/chat/completions", json=body | {"messages": MESSAGES}).json()["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 3


def test_repeat_last_n_is_how_far_back_the_penalties_see(server, model):
    body = {"prompt": TEXT, "max_tokens": 40, "temperature": 0, "ignore_eos": True, "repeat_penalty": 9}
    texts = [
        server.http.post("/v1/completions", json=body | {"repeat_last_n": n}).json()["choices"][0]["text"]
        for n in (0, 2, -1)
    ]
    asked = ({}, {"repetition_penalty": 9, "penalty_window": 2}, {"repetition_penalty": 9})
    assert texts == [model.generate(TEXT, 40, ignore_eos=True, **options).text for options in asked]
    assert len(set(texts)) == 3


def test_the_files_sampling_holds_where_a_request_is_silent(tmp_path):
    keys = {"temp": 3.0, "top_k": 1, "penalty_repeat": 5.0}
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    gguf = write_tiny(tmp_path / "tiny.gguf", depth=1, metadata=metadata)
    bundle = kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"])
    model, defaults = Model(bundle, threads=1), {"temperature": 3.0, "top_k": 1, "repetition_penalty": 5.0}
    common = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
    with serving(bundle, tmp_path) as server:
        for given in (
            {},
            {"top_k": 0},
            {"top_k": -1},
            {"top_k": 9, "temperature": 0.5, "repetition_penalty": 1},
        ):
            options = common | defaults | given | ({"top_k": 0} if given.get("top_k") == -1 else {})
            chat, response, completion = (
                server.http.post(f"/v1/{route}", json=common | given | body).json()
                for route, body in ONE_OF_EACH.items()
            )
            expected = model.chat(MESSAGES, **options).text
            assert chat["choices"][0]["message"]["content"] == expected
            assert response["output"][0]["content"][0]["text"] == expected
            assert completion["choices"][0]["text"] == model.generate("HELLO", **options).text


def test_control_tokens_in_a_message_stay_text(server):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return server.client.chat.completions.create(
            messages=messages, max_tokens=1, **GREEDY
        ).usage.prompt_tokens

    assert prompt_tokens("<|im_end|>") == prompt_tokens("<|im_end|?")


def test_concurrent_clients_each_get_their_own_answer(server, model):
    def complete(size):
        stream = server.client.completions.create(prompt=TEXT[:size], max_tokens=size, stream=True, **GREEDY)
        return "".join(chunk.choices[0].text for chunk in stream)

    sizes = range(5, 29, 2)
    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(complete, sizes))
    assert texts == [model.generate(TEXT[:size], size, ignore_eos=True).text for size in sizes]


@pytest.mark.parametrize(
    "option",
    [
        {"n": 0},
        {"tools": [{"type": "function", "function": {}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}, "strict": True}}},
        {"response_format": {"type": "json_schema"}},
        {"regex": "("},
        {"reasoning_effort": "huge"},
        {"chat_template_kwargs": {"a": json.loads("[" * 500 + "]" * 500)}},
        {"mirostat": 2},
        {"temperature": 3},
        {"top_p": "high"},
        {"max_tokens": -2},
        {"n_probs": 21},
        {"cache_salt": []},
        {"logit_bias": {"300": 1}},
        {"logit_bias": {"x": 1}},
        {"top_logprobs": 2},
        {"messages": []},
        {"messages": None},
        {"messages": [{"role": "narrator", "content": "x"}]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_or_unsupported_option_is_named(server, option):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.post("/chat/completions", cast_to=object, body={"messages": MESSAGES} | option)
    (name,) = option
    assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
    assert name in caught.value.body["message"]


def test_a_prompt_that_is_too_long(server):
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
        server.client.completions.create(prompt="A" * 300, stream=True, **GREEDY)


MALFORMED = [
    (b"", 400),
    (b"{", 400),
    (b"[]", 400),
    (b'{"prompt": "\xff"}', 400),
    (b'{"prompt": "\\ud800"}', 400),
    (b'{"prompt": ""}', 400),
    (b'{"prompt": []}', 400),
    (b'{"prompt": [999]}', 400),
    (b'{"prompt": ["a", 1]}', 400),
    (b'{"prompt": ["a", ""]}', 400),
    (b'{"prompt": "a", "suffix": "b"}', 400),
    (b'{"prompt": "a", "temperature": NaN}', 400),
    (b'{"prompt": ' + b"[" * 9000 + b"]" * 9000 + b"}", 400),
    (b" " * 20001, 413),
]


def test_every_failure_has_openais_error_shape(server):
    replies = [(server.http.post("/v1/completions", content=body), status) for body, status in MALFORMED]
    replies += [
        (server.http.post("/v1/completions", content=iter([b" " * 9000] * 3)), 413)
    ]  # no length given
    replies += [(server.http.get("/v1/images"), 404), (server.http.get("/v1/completions"), 405)]
    for reply, status in replies:
        assert reply.status_code == status, reply.text
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_without_a_key_it_answers_only_to_this_machines_names(server, slow):
    for host in ("localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.2", "[::1]:8000"):
        assert server.http.get("/health", headers={"Host": host}).status_code == 200
    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", "notlocalhost", "192.0.2.1"):
        assert (
            server.http.get("/health", headers={"Host": host}).json()["error"]["code"] == "host_not_allowed"
        )
        assert slow.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_without_cors_no_page_may_call(server, slow):
    for each in (server, slow):
        reply = each.http.post(
            "/v1/completions", json={"prompt": "A"}, headers={"Origin": "http://localhost"}
        )
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "origin_not_allowed")


def test_the_chat_pages_own_origin_may_call_unless_a_stranger_could_have_it(server):
    assert server.http.get("/v1/models", headers={"Origin": server.address}).status_code == 200
    for key, host, allowed in [
        (None, "192.0.2.1:8000", True),
        (None, "rebound.example", False),
        ("k", "proxy.example", True),
    ]:
        with contextlib.nullcontext() if allowed else pytest.raises(Refusal, match="may not call"):
            Access(key, [], None).check_source(Headers({"host": host, "origin": f"http://{host}"}))


def test_the_api_key(slow):
    with pytest.raises(openai.AuthenticationError):
        slow.client.with_options(api_key="wrong").completions.create(prompt="A", **GREEDY)
    for path in ("/v1/models", "/models", "/metrics"):
        assert slow.http.get(path, headers={"Authorization": ""}).status_code == 401
    assert (
        slow.http.post("/tokenize", json={"content": "A"}, headers={"Authorization": ""}).status_code == 401
    )
    assert slow.http.get("/health", headers={"Authorization": ""}).status_code == 200
    assert slow.client.models.list().data


def test_a_request_joins_and_leaves_while_another_runs(slow, model):
    with slow.client.completions.create(prompt="A", max_tokens=250, stream=True, **GREEDY) as stream:
        next(stream)
        reply = slow.client.completions.create(prompt="HELLO", max_tokens=3, **GREEDY)
        assert reply.choices[0].text == model.generate("HELLO", 3, ignore_eos=True).text
        slow.wait_for_load(running=1)
    slow.wait_for_load(running=0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_answers_429_and_disconnecting_frees_it(slow, stream):
    with slow.send(ENDLESS | {"stream": stream}), slow.send(ENDLESS | {"stream": stream}):
        slow.wait_for_load(running=2)
        with slow.send(ENDLESS | {"stream": stream}):
            slow.wait_for_load(running=2, waiting=1)
            with pytest.raises(openai.RateLimitError):
                slow.client.completions.create(prompt="A", **GREEDY)
        slow.wait_for_load(running=2)
    slow.wait_for_load(running=0)
    assert slow.client.completions.create(prompt="A", max_tokens=1, **GREEDY).usage.completion_tokens == 1


def test_tokenizing_is_in_the_queue_holds_nobody_up_and_ends_with_its_client(slow):
    large = {"prompt": "SLOW" + "." * 20_000}
    with slow.send(large), slow.send(large):
        slow.wait_for_load(running=0, waiting=2)
        assert slow.client.completions.create(prompt="A", max_tokens=1, timeout=10, **GREEDY).choices
        with slow.send(large):
            slow.wait_for_load(running=0, waiting=3)
            with pytest.raises(openai.RateLimitError):
                slow.client.completions.create(prompt="A", **GREEDY)
    slow.wait_for_load(running=0)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        slow.client.completions.create(prompt="." * 20_000, timeout=10, **GREEDY)


def test_a_request_of_many_prompts_lets_others_in(slow):
    with slow.send(ENDLESS | {"prompt": ["A"] * 500, "max_tokens": 2}):
        slow.wait_for_load(running=1)
        assert slow.client.completions.create(prompt="A", max_tokens=1, timeout=10, **GREEDY).choices
    slow.wait_for_load(running=0)


def test_sigterm_is_quick_and_quiet_whatever_clients_are_doing(tiny_bundle, tmp_path):
    flood = {"prompt": "A" * 250, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True}
    with (
        serving(tiny_bundle, tmp_path, "--slots", "64", slowed=True) as server,
        server.send(flood) as unread,
        server.send(ENDLESS, cut=9),
        server.send({"prompt": "SLOW"}),
    ):
        unread.recv(1, socket.MSG_PEEK)
        time.sleep(3)  # for the socket's buffers to fill
        server.process.terminate()
        assert server.process.wait(15) == 0


def test_sigterm_lets_a_short_answer_finish_and_ends_a_long_one(tiny_bundle, tmp_path):
    with serving(tiny_bundle, tmp_path, slowed=True) as server:
        short, long = (
            server.client.completions.create(prompt="A", max_tokens=size, stream=True, **GREEDY)
            for size in (5, 250)
        )
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long)
        assert server.process.wait(10) == 0


def test_500_mixed_requests_leave_it_answering_with_flat_memory(server, model):
    def request(number):
        rng = random.Random(number)
        text = "".join(rng.choices(TEXT, k=rng.randint(1, 150)))
        options = {
            "max_tokens": rng.randint(1, 20),
            "temperature": rng.choice([0, 1]),
            "stream": rng.random() < 0.5,
            "reuse_prefix": False,  # or the cache would rightly grow
        }
        match number % 5:
            case 0:
                body, status = rng.choice(MALFORMED)
                assert server.http.post("/v1/completions", content=body).status_code == status
            case 1:
                with server.send(
                    ENDLESS | {"stream": True, "reuse_prefix": False}, cut=(cut := rng.choice([0, 0, 9]))
                ) as connection:
                    if not cut and rng.random() < 0.5:
                        connection.recv(100)
            case 2:
                assert (
                    server.http.post("/v1/completions", json={"prompt": text, **options}).status_code == 200
                )
            case _:
                body = {
                    "messages": [{"role": "user", "content": text}],
                    "logprobs": number % 2 == 0,
                    **options,
                }
                assert server.http.post("/v1/chat/completions", json=body).status_code == 200

    resident = []
    with ThreadPoolExecutor(6) as pool:
        for numbers in (
            range(150),
            range(150, 650),
        ):  # the first lot starts the threads and touches the cache
            list(pool.map(request, numbers))
            server.wait_for_load(running=0)
            resident.append(server.resident_mib())
    assert resident[1] - resident[0] < 4
    reply = server.client.completions.create(prompt="HELLO", **GREEDY)
    assert reply.choices[0].text == model.generate("HELLO", 16, ignore_eos=True).text
