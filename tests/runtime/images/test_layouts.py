"""Sizes, pixels and prompts, with the real models' settings, against transformers' processors."""

import numpy as np
import pytest

from kilnlm_runtime.chat.marks import SPAN, SPAN_TOKEN, unsigned
from kilnlm_runtime.errors import ContextFullError, PromptError
from kilnlm_runtime.images.album import Album
from kilnlm_runtime.images.attachments import image_part
from kilnlm_runtime.images.layouts import lay_out
from kilnlm_runtime.images.settings import MARKS, ImageSettings
from tests.support import llama_cpp_source
from tests.support.towers import encoded, picture
from tests.support.vocabularies import small_tokenizer

USUAL = {"patch": 16, "mean": (0.5,) * 3, "deviation": (0.5,) * 3, "placeholder": 0}
SMOLVLM = ImageSettings(kind="idefics3", merge=4, side=32, tile=512, longest_edge=2048, most_rows=64, **USUAL)
QWEN = ImageSettings(kind="qwen3vl_merger", merge=2, side=48, least_rows=64, most_rows=4096, **USUAL)
GEMMA3 = ImageSettings(kind="gemma3", merge=4, side=56, tile=896, most_rows=196, **USUAL)
GEMMA4 = ImageSettings(kind="gemma4v", merge=3, side=840, most_rows=280, **USUAL)
SIZES = [(640, 480), (1, 1), (333, 777), (3000, 2001), (2049, 513), (1000, 1000), (48, 80), (1500, 9)]
# As the first release of SmolVLM has it.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}<end>\n{% endfor %}"
)
IMAGE = image_part(encoded(picture(40, 30)))


@pytest.mark.large
@pytest.mark.parametrize("size", SIZES)
def test_the_tiles_are_transformers(size):
    import transformers as hf

    image, raw = picture(*size), {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
    tiler = hf.Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    theirs, (text, tiles) = tiler([image], return_row_col_info=True, **raw), lay_out(image, SMOLVLM)
    assert np.array_equal(np.moveaxis(theirs["pixel_values"][0], 1, -1), tiles)
    framer = object.__new__(hf.Idefics3Processor)
    vars(framer).update(fake_image_token=MARKS["idefics3"].opening, global_image_tag="<global-img>")
    vars(framer).update(image_token=SPAN, image_seq_len=1)
    assert unsigned(text) == framer.replace_image_token(theirs, 0)

    theirs = hf.Gemma3ImageProcessorPil(size={"height": 896, "width": 896})([image], **raw)
    assert np.array_equal(np.moveaxis(theirs["pixel_values"], 1, -1), lay_out(image, GEMMA3).tiles)
    bounds = {"shortest_edge": 64 * 32**2, "longest_edge": 4096 * 32**2}
    theirs = hf.Qwen2VLImageProcessorPil(patch_size=16, size=bounds)([image], **raw)
    assert tuple(16 * theirs["image_grid_thw"][0, 1:]) == lay_out(image, QWEN).tiles[0].shape[:2]
    last = hf.Gemma4ImageProcessorPil()([image], **raw)["image_position_ids"][0].max(0)
    assert tuple(16 * (last[::-1] + 1)) == lay_out(image, GEMMA4).tiles[0].shape[:2]


@pytest.mark.parametrize("size", [(60_000, 1), (1, 60_000), (900, 700)])
def test_a_strip_and_low_detail_keep_within_their_rows(size):
    for settings, low in ((QWEN, 256), (GEMMA4, 70), (SMOLVLM, 64)):
        for low_detail, most in ((False, settings.most_rows), (True, low)):
            tiles = lay_out(picture(*size), settings, low_detail).tiles
            assert 0 < tiles[0].size / 3 / (16 * settings.merge) ** 2 <= most
        assert len(tiles) == 1


def prompt(folder, template, settings, messages):
    control = ["<s>", "<end>", "<|image|>", "<global-img>", *dict.fromkeys(MARKS[settings.kind])]
    tokenizer = small_tokenizer(folder, control, [], template=template)
    if album := Album(messages, settings, "m"):
        album.decode(None, lambda: None)
    tokens = tokenizer.encode_chat(album.messages, images=album or None)
    spelt = (b"@" if each == SPAN_TOKEN else tokenizer.token_bytes(each, special=True) for each in tokens)
    return b"".join(spelt).decode()


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if p is not IMAGE else p for p in parts]}


def test_a_template_that_takes_only_parts(tmp_path):
    low = {**IMAGE, "image_url": IMAGE["image_url"] | {"detail": "low"}}
    messages = [{"role": "user", "content": [low, *user("What?")["content"]]}]
    messages += [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
    tile = "<fake_token_around_image><global-img>@<fake_token_around_image>"
    expected = f"User:{tile}What?<end>\nAssistant: A<end>\nUser: B<end>\n"
    assert prompt(tmp_path, ONLY_PARTS, SMOLVLM, messages).endswith(expected)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Qwen3.5-4B", QWEN, "user\nSee {0} and {0}<|im_end|>"),
        ("google-gemma-4-31B-it", GEMMA4, "user\nSee{0}and{0}<turn|>"),
    ],
)
def test_real_templates_with_images_from_a_user_and_a_tool(tmp_path, name, settings, expected):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [user("See ", IMAGE, " and ", IMAGE), {"role": "assistant", "tool_calls": [call]}]
    messages.append({**user("RESULT", IMAGE), "role": "tool", "tool_call_id": "1"})
    text, marks = prompt(tmp_path, llama_cpp_source.template(name), settings, messages), MARKS[settings.kind]
    frame = f"{marks.opening}@{marks.closing}"
    assert expected.format(frame) in text and f"RESULT{frame}" in text
    assert text.count(marks.opening) == 3 and "image_pad" not in text and "<|image|>" not in text


def test_what_is_refused(tmp_path):
    with pytest.raises(PromptError, match="drops image 1"):
        prompt(tmp_path, "{{ (messages[0].content | string)[:16] }}", QWEN, [user(IMAGE)])
    with pytest.raises(PromptError, match="more than 100 images"):
        Album([user(*[IMAGE] * 101)], QWEN, "m")
    decoded = []
    with pytest.raises(ContextFullError):
        Album([user(*[IMAGE] * 100)], GEMMA4, "m").decode(500, lambda: decoded.append(1))
    assert len(decoded) == 2
