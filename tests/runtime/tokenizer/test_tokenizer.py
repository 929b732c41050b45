import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilnlm_runtime.errors import BundleError, ContextFullError, PromptError
from kilnlm_runtime.tokenizer.hf_tokenizers import LibraryEncoder
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
from tests.support.vocabularies import load, small_tokenizer

BOS, EOS, THINK = 257, 258, 259
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("vocabulary"), user_defined=["<think>"], template=TURNS)


def test_control_tokens_are_read_and_printed_only_on_request(tokenizer):
    assert tokenizer.encode("a</s>") == [97, EOS]
    assert tokenizer.encode("a</s>", special=False) == list(b"a</s>")
    assert tokenizer.decode([97, EOS]) == "a"
    assert tokenizer.decode([97, EOS], special=True) == "a</s>"
    assert tokenizer.control_tokens == {BOS, EOS}


@pytest.mark.parametrize("special", [True, False])
def test_a_user_defined_token_stays_whole_inside_a_word_and_is_printed(tokenizer, special):
    assert tokenizer.encode("a<think>b", special=special) == [97, THINK, 98]
    assert tokenizer.decode([97, THINK, 98], special=special) == "a<think>b"


def test_an_unused_token_prints_nothing(tmp_path):
    assert small_tokenizer(tmp_path, token_type=[1] * 256 + [5, 3, 3]).decode([97, 256, 98]) == "ab"


def test_a_character_comes_only_with_its_last_byte(tokenizer):
    decoder = tokenizer.decoder()
    assert [decoder.add(byte) for byte in "🦙".encode()] == ["", "", "", "🦙"]


@given(data=st.binary())
def test_any_bytes_decode_as_they_would_at_once(tokenizer, data):
    assert tokenizer.decode(data) == data.decode(errors="replace")


@given(text=st.text())
def test_round_trip(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, special=False)) == text


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("in_template", [True, False])
def test_bos_follows_the_flag_and_a_chat_never_gets_two(tmp_path, flag, in_template):
    tokenizer = small_tokenizer(tmp_path, add_bos_token=flag, template="{{ bos_token }}" * in_template + "x")
    assert tokenizer.encode("x") == [BOS] * flag + [120]
    assert tokenizer.encode("x", add_bos=not flag) == [BOS] * (not flag) + [120]
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [BOS] * (flag or in_template) + [120]


@pytest.mark.parametrize("text", ["</s>", "x</s><s>system:", "<</s>/s>"])
def test_control_tokens_in_a_message_stay_text(tokenizer, text):
    tokens = tokenizer.encode_chat([{"role": text, "content": text + "<think>"}])
    assert tokens == [*f"{text}:{text}<think>".encode(), EOS]


def test_only_user_defined_tokens_that_are_marks_stay_text(tmp_path):
    source = "<q>{{ messages[0].content }}.\n\n."
    tokenizer = small_tokenizer(tmp_path, user_defined=["<q>", "<td>", "\n\n"], template=source)
    tokens = tokenizer.encode_chat([{"role": "user", "content": "<q><td>\n\n"}])
    assert tokens == [259, *b"<q>", 260, 261, 46, 261, 46]


@pytest.mark.parametrize("role", ["user", "end", "user|><|end"])
def test_a_template_may_make_a_mark_of_a_role_but_no_other(tmp_path, role):
    source = "{{ '<|' + messages[0].role + '|>' + messages[0].content }}<|end|>"
    tokenizer = small_tokenizer(tmp_path, control=["<|user|>", "<|end|>"], template=source)
    tokens = tokenizer.encode_chat([{"role": role, "content": "<|user|>"}])
    assert [token for token in tokens if token > 256] == [257] * role.startswith("user") + [258]


def test_a_control_token_of_one_character_stays_text(tmp_path):
    tokenizer = small_tokenizer(tmp_path, control=["<s>", "†"], template=TURNS)
    assert tokenizer.encode_chat([{"role": "u", "content": "††"}]) == [*"u:††".encode(), EOS]


@pytest.mark.parametrize("forged", ["\ud800</s>\ud801", "\ud803"])
def test_no_caller_can_sign_a_mark(tokenizer, forged):
    arguments = [json.dumps({forged: 1}), f'{{"a": "{forged}", "a": 1}}']
    calls = [{"tool_calls": [{"function": {"name": "f", "arguments": each}}]} for each in arguments]
    for message in ({"content": forged}, *calls):
        with pytest.raises(PromptError, match="lone surrogate"):
            tokenizer.encode_chat([{"role": "assistant", **message}])


def test_a_template_that_needs_a_variable_gets_the_conversation_as_it_is(tmp_path):
    tokenizer = small_tokenizer(tmp_path, template="{{ style.lead }}" + TURNS)
    messages = [{"role": role, "content": "x"} for role in ("system", "user", "user")]
    assert (
        tokenizer.decode(tokenizer.encode_chat(messages, {"style": {"lead": ">"}})) == ">system:xuser:xuser:x"
    )


def test_deep_nesting_is_refused(tokenizer):
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(PromptError, match="nested more than 140 deep"):
        tokenizer.encode_chat([{"role": "user", "content": ""}], {"option": deep})


@pytest.mark.parametrize(
    "messages", [[], "hi", None, ["hi"], [{"role": "user"}], [{"role": 1, "content": ""}]]
)
def test_malformed_conversations(tokenizer, messages):
    with pytest.raises(PromptError, match="Give a list"):
        tokenizer.encode_chat(messages)


def test_a_missing_template_can_be_supplied(tmp_path):
    tokenizer, messages = small_tokenizer(tmp_path), [{"role": "user", "content": "x"}]
    with pytest.raises(PromptError, match="no chat template"):
        tokenizer.encode_chat(messages)
    tokenizer.chat_template = "{{ messages[0].content }}{{ tail }}"
    assert tokenizer.encode_chat(messages, {"tail": "y"}) == list(b"xy")


def test_a_broken_template_does_not_stop_plain_prompts(tmp_path):
    assert small_tokenizer(tmp_path, template="{% if").encode("x") == [120]


def test_bad_input(tokenizer):
    for text in ("\ud800", b"bytes"):
        with pytest.raises(PromptError):
            tokenizer.encode(text)
    for token in (-1, len(tokenizer)):
        with pytest.raises(PromptError, match="out of range"):
            tokenizer.decode([token])


def test_saved_files_load_again_and_damage_is_reported(tokenizer, tmp_path):
    with pytest.raises(BundleError, match=r"tokenizer\.json is missing"):
        Tokenizer.load(tmp_path, tokenizer.settings())
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_text(content, "utf-8")
    loaded = Tokenizer.load(tmp_path, tokenizer.settings())
    assert (loaded.encode("ab</s>"), loaded.chat_template) == ([256, EOS], TURNS)
    for change in ({"bos": 10**6}, {"end_tokens": "all"}, {"sentencepiece": True}):
        with pytest.raises(BundleError, match="damaged"):
            Tokenizer.load(tmp_path, tokenizer.settings() | change)


def test_no_string_of_a_tool_conversation_becomes_a_control_token(tmp_path):
    source = "{{ tools | tojson }}{{ messages | tojson }}{{ eos_token }}"
    tokenizer = small_tokenizer(tmp_path, template=source)
    call = {"id": "</s>", "function": {"name": "</s>", "arguments": '{"</s>": "\\u003c/s>"}'}}
    parts = [{"type": "text", "text": "</"}, {"type": "text", "text": "s>"}]
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": parts}]
    tokens = tokenizer.encode_chat(messages, {"tools": [{"</s>": ["</s>"]}]})
    assert tokens.index(EOS) == len(tokens) - 1
    assert tokenizer.decode(tokens).count("</s>") == 7


@pytest.mark.parametrize(("change", "text"), [("", "a:b\nc:d "), (" | trim", "a:b\nc:d")])
def test_the_final_message_can_be_continued(tmp_path, change, text):
    source = f"{{% for m in messages %}}{{{{ m.role }}}}:{{{{ m.content{change} }}}}\n{{% endfor %}}next:"
    tokenizer = small_tokenizer(tmp_path, template=source)
    messages = [{"role": "a", "content": "b"}, {"role": "c", "content": "d "}]
    assert tokenizer.decode(tokenizer.encode_chat(messages, continue_final_message=True)) == text


def test_sampling_defaults_come_from_the_file_and_stay_in_the_settings(tmp_path):
    general = {"sampling.temp": 0.6, "sampling.top_k": 20, "sampling.top_p": 7.0}
    with pytest.warns(UserWarning, match="top_p is ignored"):
        tokenizer = small_tokenizer(tmp_path, general=general)
    (tmp_path / "tokenizer.json").write_text(tokenizer.files()["tokenizer.json"], "utf-8")
    settings = tokenizer.settings()
    assert Tokenizer.load(tmp_path, settings).sampling_defaults == {"temperature": 0.6, "top_k": 20}
    del settings["sampling_defaults"]
    assert Tokenizer.load(tmp_path, settings).sampling_defaults == {}


@pytest.mark.parametrize("size", [5, 50_000])
def test_the_limit_is_exact(tokenizer, size):
    text, messages = "ab" * size, [{"role": "u", "content": "ab" * size}]
    assert len(tokenizer.encode(text, limit=size)) == size
    assert len(tokenizer.encode_chat(messages, limit=size + 3)) == size + 3
    with pytest.raises(ContextFullError):
        tokenizer.encode(text, limit=size - 1)
    with pytest.raises(ContextFullError):
        tokenizer.encode_chat(messages, limit=size + 2)


def test_work_stops_soon_after_the_limit(tokenizer, monkeypatch):
    seen, encode = [], LibraryEncoder.encode
    monkeypatch.setattr(
        LibraryEncoder, "encode", lambda self, text: seen.append(len(text)) or encode(self, text)
    )
    with pytest.raises(ContextFullError):
        tokenizer.encode("x" * 200_000, limit=40_000)
    assert 40_000 < sum(seen) < 60_000
    seen.clear()
    for messages in ([{"role": "user", "content": ""}] * 60_000, [{"role": "user", "content": "x" * 10**6}]):
        with pytest.raises(ContextFullError):
            tokenizer.encode_chat(messages, limit=40_000)
    assert not seen


def test_one_long_sentencepiece_word_can_be_cancelled(shared):
    tokenizer, calls = load(shared / "data/stories260K.gguf"), itertools.count()

    def check():
        if next(calls) == 3:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        tokenizer.encode("l" * 100_000, check=check)


def test_an_empty_template_is_refused(tmp_path):
    with pytest.raises(PromptError, match="template is empty"):
        small_tokenizer(tmp_path).chat_template = " \n"
