"""Images in every protocol, with the real clients. A seed's answer shows which image the model saw."""

import base64
import socket

import pytest

import kilnlm
from kilnlm_runtime.images.attachments import image_part
from tests.support.serving import serving
from tests.support.towers import encoded, picture

DATA = encoded(picture(70, 40), "JPEG")
URL, TEXT = f"data:image/jpeg;base64,{DATA}", {"type": "text", "text": "WHAT?"}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": DATA}}
GREEDY = {"temperature": 0, "regex": "[A-Z]{12}"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def server(tiny_seeing, tmp_path_factory):
    with serving(tiny_seeing("idefics3") / "bundle", tmp_path_factory.mktemp("images")) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny_seeing):
    with kilnlm.load(tiny_seeing("idefics3") / "bundle", threads=1) as loaded:
        yield loaded


def test_each_client_gets_the_answer_about_its_image(server, model):
    wanted = model.chat(user(image_part(DATA), TEXT), **GREEDY)
    assert wanted.text != model.chat(user(image_part(encoded(picture(70, 40, 1))), TEXT), **GREEDY).text
    own, count = {"model": "m", "extra_body": GREEDY}, len(wanted.prompt_tokens)

    parts = user({"type": "image_url", "image_url": {"url": URL}}, TEXT)
    chunks = server.client.chat.completions.create(messages=parts, stream=True, **own)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted.text
    parts = user({"type": "input_image", "image_url": URL, "detail": "auto"}, TEXT | {"type": "input_text"})
    response = server.client.responses.create(input=parts, **own)
    assert (response.output_text, response.usage.input_tokens) == (wanted.text, count)
    later = server.client.responses.create(input="WHY?", previous_response_id=response.id, **own)
    assert later.usage.input_tokens_details.cached_tokens >= count - 12

    message = server.anthropic.messages.create(messages=user(BLOCK, TEXT), max_tokens=99, **own)
    assert message.content[0].text == wanted.text
    assert server.anthropic.messages.count_tokens(model="m", messages=user(BLOCK, TEXT)).input_tokens == count

    images, greedy = [base64.b64decode(DATA)], {"temperature": 0, "num_predict": 8}
    plain = model.chat(user(image_part(DATA), TEXT), 8, temperature=0).text
    asked = [{"role": "user", "content": "WHAT?", "images": images}]
    assert server.ollama.chat("m", asked, options=greedy).message.content == plain
    assert server.ollama.generate("m", "WHAT?", images=images, options=greedy).response == plain
    assert "vision" in server.ollama.show("m").capabilities
    assert server.http.get("/props").json()["modalities"]["vision"] is True


def test_an_image_in_a_tools_result(server, model):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [image_part(DATA)]}
    wanted = model.chat([*user(TEXT), {"role": "assistant", "tool_calls": [call]}, result], **GREEDY)
    assert wanted.prompt_tokens.count(model.jobs.image_settings.placeholder) == 80

    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    messages = [*user(TEXT), used, *user({"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]})]
    message = server.anthropic.messages.create(model="m", messages=messages, max_tokens=99, extra_body=GREEDY)
    assert message.content[0].text == wanted.text
    items = [{"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}]
    items.append(
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": URL}],
        }
    )
    response = server.client.responses.create(model="m", input=user(TEXT) + items, extra_body=GREEDY)
    assert response.output_text == wanted.text


def test_no_address_or_path_is_opened(server, tmp_path):
    picture(9, 9).save(path := tmp_path / "mine.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for name in (f"http://127.0.0.1:{ours.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            for route, body in {
                "/v1/chat/completions": {"messages": user({"type": "image_url", "image_url": {"url": name}})},
                "/v1/responses": {"input": user({"type": "input_image", "image_url": name})},
                "/v1/messages": {"messages": user({"type": "image", "source": {"type": "url", "url": name}})},
                "/api/generate": {"images": [name]},
            }.items():
                reply = server.http.post(route, json=body)
                assert reply.status_code == 400 and "Image 1 is not" in reply.text
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_refusals(server):
    for images, words in (
        ([DATA, DATA[:-200]], "Image 2 is damaged"),
        ([DATA] * 101, "more than 100 images"),
        ([DATA] * 99, "prompt is too long"),
    ):
        reply = server.http.post("/api/generate", json={"prompt": "A", "images": images})
        assert reply.status_code == 400 and words in reply.text


def test_only_images_may_make_a_body_large(server):
    photo = {"images": [encoded(picture(1000, 900), "BMP")], "options": {"num_predict": 1}, "stream": False}
    assert server.http.post("/api/generate", json=photo).json()["eval_count"] == 1
    assert server.http.post("/v1/completions", json={"prompt": [1] * 2_200_000}).status_code == 413
