"""`--image`, `/image`, and saved conversations that hold one."""

import json

import pytest

import kilnlm
from tests.support.towers import picture


@pytest.mark.large
def test_an_image_in_generate_chat_and_a_saved_chat(run, tiny_seeing, tiny_bundle, tmp_path):
    bundle, photo, saved = tiny_seeing("idefics3") / "bundle", tmp_path / "a b.jpg", tmp_path / "chat.json"
    picture(60, 20).save(photo)
    first = json.loads(run("generate", bundle, "WHAT?", "--image", photo, "-n", 6, "--json")[1])
    assert run("chat", bundle, "--image", photo, "-n", 6, stdin=f"WHAT?\n/save {saved}\n".encode())[0] == 0
    messages = json.loads(saved.read_text())
    assert messages[1]["content"] == first["text"]
    whole = run("chat", bundle, "-n", 6, stdin=f"/image '{photo}'\nWHAT?\nWHY?\n".encode())[1]
    for status, _, error in (
        run("generate", tiny_bundle, "A", "--image", photo),
        run("chat", tiny_bundle, "--image", photo),
    ):
        assert status and "reads only text" in error
    photo.unlink()
    assert "Cannot read" in run("generate", bundle, "A", "--image", photo)[2]
    resumed = run("chat", bundle, "-n", 6, stdin=f"/load {saved}\nWHY?\n/save {saved}\n".encode())[1]
    assert resumed.strip() and whole.endswith(resumed)
    with kilnlm.load(bundle) as model:
        assert model.chat(messages[:1], 6).prompt_tokens == first["prompt_tokens"]
