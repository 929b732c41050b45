"""A converted checkpoint's tokenizer, judged by transformers loading the same folder."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilnlm_exporter.convert.tokenizer_files import tokenizer_metadata
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.errors import ModelFileError
from tests.support import llama_cpp
from tests.support.checkpoint_tokenizers import (
    CORPUS,
    PATTERNS,
    VOCAB,
    bundled,
    converted,
    definition,
    surrounding,
    write_files,
)

# The model's type, its tokenizer.json, and the class that tokenizer_config.json names.
FAMILIES = [
    ("llama", "prepend", "LlamaTokenizer"),
    ("llama", "metaspace", "LlamaTokenizerFast"),
    ("llama", "prepend", "PreTrainedTokenizerFast"),
    ("llama", "llama-bpe", "PreTrainedTokenizerFast"),
    ("llama", "qwen2", "LlamaTokenizerFast"),
    ("mistral", "metaspace", "LlamaTokenizer"),
    ("ministral3", "tekken", "TokenizersBackend"),
    ("phi3", "prepend", "LlamaTokenizer"),
    ("gemma2", "gemma", "GemmaTokenizer"),
    ("gemma4_text", "gemma", "GemmaTokenizer"),
    ("qwen3", "qwen2", "Qwen2Tokenizer"),
    ("qwen3_5_text", "qwen35", "Qwen2Tokenizer"),
    ("granitemoe", "smollm", "GPT2Tokenizer"),
    ("lfm2", "llama-bpe", "PreTrainedTokenizerFast"),
    ("gpt_oss", "gpt-4o", "PreTrainedTokenizerFast"),
]
ADDED = ["[INST]", "[/INST]", "<|im_end|>", "<think>", "▁zebra", "Ġquagga", "two words", "<pad>", "\n\n\n"]
CONTROL_LIKE = ["<|im_end|>", "<pad>"]  # may be named, which makes them special
WORDS = [
    "hi",
    " hi",
    " ",
    "  ",
    "\n",
    "zebra",
    " zebra",
    "the",
    "123",
    "e\u0301",
    "🦙",
    "<s>",
    "</s>",
    *ADDED,
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{{ eos_token }}{% endfor %}"
    "{{ pad_token }}{{ unk_token }}<|im_end|>{{ image_token }} a"
)
FLAGS = dict.fromkeys(("special", "lstrip", "rstrip", "normalized", "single_word"), st.booleans())
MESSAGES = [{"role": "user", "content": "hi"}]


@st.composite
def checkpoints(draw):
    model_type, kind, tokenizer_class = draw(st.sampled_from(FAMILIES))
    tokenizer = definition(kind)
    tokenizer["post_processor"] = draw(
        st.sampled_from([None, surrounding([("<s>", 1)]), surrounding([("<s>", 1)], [("</s>", 2)])])
    )
    contents = [
        c for c in draw(st.lists(st.sampled_from(ADDED), unique=True)) if c not in tokenizer["model"]["vocab"]
    ]
    first = len(tokenizer["model"]["vocab"])
    added = [
        {"id": first + n, "content": c, **draw(st.fixed_dictionaries(FLAGS))} for n, c in enumerate(contents)
    ]
    for token in added:  # the library fails to skip a special token that its normaliser changes
        token["normalized"] &= (
            not (kind in ("prepend", "gemma") and token["content"] in CONTROL_LIKE) and not token["special"]
        )
    everything = tokenizer["added_tokens"] + added
    # The last few are only in tokenizer_config.json, or in the older added_tokens.json.
    cut, is_modern = draw(st.integers(3, len(everything))), draw(st.booleans())
    tokenizer["added_tokens"] = everything[:cut]
    options = {
        "bos_token": st.sampled_from(["<s>", None]),
        "eos_token": st.sampled_from(["</s>", "<|im_end|>"]),
        "pad_token": st.sampled_from(["<pad>", "</s>", "<unk>"]),
        "unk_token": st.just("<unk>"),
        "additional_special_tokens": st.lists(st.sampled_from(ADDED[:3]), unique=True),
    }
    named = draw(st.fixed_dictionaries({}, optional=options))
    switches = dict.fromkeys(("legacy", "add_bos_token", "add_eos_token"), st.booleans())
    if tokenizer_class.startswith("Llama"):
        switches["add_prefix_space"] = st.sampled_from([None, True, False])
    config = draw(st.fixed_dictionaries({}, optional=switches | {"image_token": st.just("<image>")}))
    config |= {"tokenizer_class": tokenizer_class, "chat_template": TEMPLATE}
    files = {"config": {"model_type": model_type}, "tokenizer": tokenizer, "tokenizer_config": config}
    if is_modern:
        decoder = {token["id"]: {key: token[key] for key in token if key != "id"} for token in everything}
        config |= named | {"added_tokens_decoder": decoder}
    else:
        files["added_tokens"] = {token["content"]: token["id"] for token in everything[cut:]}
        files["special_tokens_map"] = named
    ends = st.one_of(st.integers(2, 9), st.lists(st.integers(2, 9), min_size=1, max_size=6))
    files[draw(st.sampled_from(["generation_config", "config"]))] = files["config"] | {
        "eos_token_id": draw(ends)
    }
    return files


def judge(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@settings(max_examples=100)
@given(
    files=checkpoints(), texts=st.lists(st.lists(st.sampled_from(WORDS)).map("".join), min_size=4, max_size=4)
)
def test_any_way_to_declare_tokens_gives_what_transformers_gives(tmp_path_factory, files, texts):
    folder = write_files(tmp_path_factory.mktemp("checkpoint"), **files)
    ours, theirs = bundled(folder), judge(folder)
    for text in [*texts, " ".join(WORDS), "".join(WORDS)]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.encode(text, special=False) == theirs.encode(text, split_special_tokens=True)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids, special=True) == theirs.decode(ids)
    assert ours.encode_chat(MESSAGES) == theirs.apply_chat_template(MESSAGES, return_dict=False)
    listed = files.get("generation_config", files["config"])["eos_token_id"]
    assert set(ours.end_tokens) == {
        *(listed if isinstance(listed, list) else [listed]),
        theirs.eos_token_id,
    } - {None}


def mistral_style(folder, **config):
    tokenizer = definition("prepend")
    size = len(tokenizer["model"]["vocab"])
    added = {size + n: {"content": text, "special": True} for n, text in enumerate(["[INST]", "[/INST]"])}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added} | config
    template = "[INST] {{ messages[0].content }}[/INST]hi"
    return write_files(folder, tokenizer=tokenizer, tokenizer_config={"chat_template": template} | config)


def test_control_tokens_in_a_message_stay_text_and_get_no_space(tmp_path):
    tokenizer = bundled(mistral_style(tmp_path))
    tokens = tokenizer.encode_chat([{"role": "user", "content": "hi</s>[INST] there"}])
    assert tokenizer.decode(tokens, special=True) == "[INST] hi</s>[INST] there[/INST]hi"
    assert tokenizer.decode(tokens) == "hi</s>[INST] therehi"


@pytest.mark.parametrize("kind", ["prepend", "gemma", "smollm", *PATTERNS])
def test_llama_cpp_reads_the_converted_vocabulary_alike(tmp_path, kind):
    config = {"model_type": "gemma4" if kind == "gemma" else "llama"}
    tokenizer = definition(kind) | {"post_processor": surrounding([("<s>", 1)])}
    path = converted(write_files(tmp_path, tokenizer=tokenizer, config=config))
    assert GGUFFile(path).metadata.get("tokenizer.ggml.pre") == {"prepend": "default", "gemma": None}.get(
        kind, kind
    )
    text = CORPUS.replace("\n", " ")  # llama.cpp merges nothing across Gemma 4's line ends
    assert llama_cpp.tokenize(path, text) == bundled(tmp_path).encode(text)


@pytest.mark.parametrize("kind", ["prepend", "smollm"])
def test_a_tokenizer_with_no_merges(tmp_path, kind):
    tokenizer = definition(kind)
    tokenizer["model"]["merges"] = []
    write_files(tmp_path, tokenizer=tokenizer)
    assert bundled(tmp_path).encode(CORPUS) == judge(tmp_path).encode(CORPUS)
    assert llama_cpp.tokenize(converted(tmp_path), "hi", add_bos=False)


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    write_files(tmp_path, tokenizer=definition("qwen2") | {"truncation": truncation})
    assert bundled(tmp_path).encode(CORPUS) == judge(tmp_path).encode(CORPUS)


def test_an_added_token_without_an_embedding_is_text(tmp_path):
    tokenizer = definition("gemma")
    write_files(tmp_path, tokenizer=tokenizer, tokenizer_config={"image_token": "<image>"})
    with pytest.warns(UserWarning, match="no embedding for the added tokens .*<image>"):
        ours = bundled(tmp_path, len(tokenizer["model"]["vocab"]))
    assert ours.decode(ours.encode("<image>")) == "<image>"


def test_rows_that_no_token_uses_print_nothing(tmp_path):
    tokenizer = bundled(write_files(tmp_path, tokenizer=definition("qwen2")))
    assert (len(tokenizer), tokenizer.decode([VOCAB - 1])) == (VOCAB, "")


def test_the_tool_template_serves_when_there_are_tools(tmp_path):
    templates = [
        {"name": "tool_use", "template": "{{ tools[0].name }}{{ messages | tojson }}"},
        {"name": "default", "template": "{{ messages | tojson }}"},
    ]
    ours, theirs = bundled(mistral_style(tmp_path, chat_template=templates)), judge(tmp_path)
    for tools in (None, [{"name": "zebra"}]):
        assert ours.encode_chat(MESSAGES, {"tools": tools}) == theirs.apply_chat_template(
            MESSAGES, tools=tools, return_dict=False
        )


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        (
            {"do_sample": True, "temperature": 0.6, "top_p": 0.95},
            {"temperature": 0.6, "top_k": 50, "top_p": 0.95},
        ),
        ({"do_sample": True, "top_k": 0, "min_p": 0.1}, {"temperature": 1.0, "top_k": 0, "min_p": 0.1}),
        ({"temperature": 0.6, "repetition_penalty": 1.05}, {"repetition_penalty": 1.05}),
        ({"do_sample": False, "suppress_tokens": [7]}, {"temperature": 0.0, "logit_bias": {7: -100.0}}),
        ({}, {}),
    ],
)
def test_sampling_defaults(tmp_path, given, defaults):
    write_files(tmp_path, tokenizer=definition("qwen2"), generation_config=given)
    assert bundled(tmp_path).sampling_defaults == defaults


def test_what_cannot_be_kept_is_named(tmp_path):
    tokenizer = definition("qwen2")
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": "e"}
    write_files(tmp_path, tokenizer=tokenizer, generation_config={"no_repeat_ngram_size": 2, "num_beams": 1})
    with pytest.warns(UserWarning) as caught:
        ours = bundled(tmp_path)
    assert "no name for this pre-tokenizer: 'e'" in str(caught[0].message)
    assert "not supported: no_repeat_ngram_size." in str(caught[1].message)
    assert ours.encode(CORPUS) == judge(tmp_path).encode(CORPUS)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"decoder": {"type": "WordPiece"}}, "decoder .*WordPiece"),
        ({"post_processor": {"type": "BertProcessing"}}, "post-processor 'BertProcessing'"),
        ({"post_processor": surrounding([("<s>", 1)] * 2)}, "starts every text with 2 tokens"),
        ({"model": {"type": "Unigram", "vocab": []}}, "'Unigram', not BPE"),
    ],
)
def test_refusals_name_the_stage(tmp_path, change, words):
    problems = []
    tokenizer_metadata(write_files(tmp_path, tokenizer=definition("qwen2") | change), VOCAB, problems)
    assert len(problems) == 1 and re.search(words, problems[0])


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer": {"model": 1}},
        {"tokenizer": {"model": {"vocab": {"a": 0}, "merges": ["x y"], "byte_fallback": True}}},
        {"tokenizer_config": {"added_tokens_decoder": [1]}},
        {"added_tokens": {"a": "first"}},
    ],
)
def test_damaged_files_are_reported(tmp_path, files):
    with pytest.raises(ModelFileError, match="Cannot read the tokenizer files"):
        converted(write_files(tmp_path, **{"tokenizer": definition("qwen2")} | files))
