import functools
import itertools
import random
import subprocess
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.tokenizer.pre_tokenizers import PRE_TOKENIZERS, recognised_name
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf, vocabulary_problems
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from tests.support import llama_cpp, llama_cpp_source
from tests.support.checkpoint_tokenizers import PATTERNS
from tests.support.vocabularies import BYTES, awkward_text, load, small_tokenizer, write_vocabulary

PUBLIC = ["deepseek-coder", "gpt-2", "llama-spm", "phi-3", "starcoder"]
LARGE = ["deepseek-llm", "falcon", "gemma-4", "llama-bpe", "qwen35"]
MARKERS = [
    "<s>",
    "</s>",
    "<unk>",
    "<|endoftext|>",
    "<|end|>",
    "<|user|>",
    "<fim_prefix>",
    "<|EOT|>",
    "<0x41>",
]
load_once = functools.cache(load)


@pytest.fixture(params=PUBLIC)
def public(request, shared):
    return shared / "data" / "vocab" / f"ggml-vocab-{request.param}.gguf"


def recorded_cases(path):
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]  # not every file ends with the separator
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) >= 46
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]


def test_recorded_cases(public):
    tokenizer = load_once(public)
    for text, ids in recorded_cases(public):
        assert tokenizer.encode(text, add_bos=False, special=False) == ids
        assert tokenizer.decode(ids) == text


def test_hugging_face_reads_tokenizer_json_alike(public):
    ours = load_once(public)
    theirs = tokenizers.Tokenizer.from_str(ours.files()["tokenizer.json"])
    for text, ids in recorded_cases(public):
        assert theirs.encode(text).ids == ours.encode(text)
        assert theirs.decode(ids) == text


@pytest.mark.parametrize("special", [True, False])
def test_generated_text_gives_llama_cpps_ids(public, special):
    text = awkward_text(special, extra=MARKERS)
    assert load_once(public).encode(text, special=special) == llama_cpp.tokenize(
        public, text, special=special
    )


@pytest.fixture(scope="module")
def every_pair():
    """A vocabulary in which most neighbouring bytes merge, so that any wrong cut between words shows."""
    common = [BYTES[byte] for byte in [*range(9, 14), *range(32, 0xC0), 0xC2, 0xC3, 0xD0, 0xE2, 0xE4, 0xF0]]
    pairs = list(itertools.product(common, repeat=2))
    random.Random(0).shuffle(pairs)
    tokens = [*BYTES, *map("".join, pairs), "the", "\u0120the"]  # no merge makes the last two
    return {"model": "gpt2", "tokens": tokens, "merges": [*map(" ".join, pairs)]}


@pytest.mark.parametrize("name", [name for name in PRE_TOKENIZERS if name != "pixtral"])
def test_each_pre_tokenizer_cuts_as_llama_cpp_does(name, every_pair, tmp_path):
    path, text = write_vocabulary(tmp_path / "v.gguf", pre=name, **every_pair), awkward_text(name)
    if name in (
        "tekken",
        "gpt-4o",
    ):  # older releases of llama.cpp cut a word at a mark, and pixtral as Llama 3
        text = "".join(letter for letter in text if not unicodedata.category(letter).startswith("M"))
    assert load(path).encode(text) == llama_cpp.tokenize(path, text)


@pytest.mark.parametrize(("name", "pattern"), [("tekken",) * 2, ("pixtral", "tekken"), ("gpt-4o",) * 2])
def test_marks_stay_in_their_words_as_the_makers_have_it(name, pattern, every_pair, tmp_path):
    text = "नमस्ते दुनिया สวัสดีครับ cafe\u0301's camelCase 12345 it's"
    ours = load(write_vocabulary(tmp_path / "v.gguf", pre=name, add_bos_token=False, **every_pair))
    theirs = tokenizers.Tokenizer.from_str(ours.files()["tokenizer.json"])
    theirs.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PATTERNS[pattern]), "isolated")
    assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize("name", LARGE)
def test_the_vocabularies_of_llama_cpps_source(name):
    path = llama_cpp_source.vocabulary(name)
    tokenizer = load(path)
    for text, ids in recorded_cases(path):
        assert tokenizer.encode(text, add_bos=False, special=False) == ids
        assert tokenizer.decode(ids) == text
    runs = "".join(f"a{space * count}" for space in "\n \t" for count in range(1, 70))
    text = runs + awkward_text(name, extra=["<|turn>", "<|channel>", "<|im_start|>", "<|eot_id|>"])
    assert tokenizer.encode(text) == llama_cpp.tokenize(path, text)
    ends = [tokenizer.decode([token], special=True) for token in tokenizer.end_tokens]
    assert "</s>" not in ends and tokenizer.decode(tokenizer.encode("a</s>")) == "a</s>"
    assert name != "gemma-4" or set(ends) == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "qwen2",
        "gpt-2",
        "mpt",
        "falcon",
        "starcoder",
        "refact",
        "command-r",
        "deepseek-coder",
        "deepseek-llm",
    ],
)
def test_each_fingerprint_is_its_vocabularys(name):
    assert (
        recognised_name(GGUFFile(llama_cpp_source.vocabulary(name)).metadata["tokenizer.ggml.tokens"]) == name
    )


@pytest.mark.parametrize("pre", [None, "default"])
def test_llama_3_is_recognised_without_its_pre_tokenizers_name(pre):
    path = llama_cpp_source.vocabulary("llama-bpe")
    metadata = {key: value for key, value in GGUFFile(path).metadata.items() if key != "tokenizer.ggml.pre"}
    metadata |= {"tokenizer.ggml.pre": pre} if pre else {}
    tokenizer = tokenizer_from_gguf(SimpleNamespace(metadata=metadata))
    for text, ids in recorded_cases(path):
        assert tokenizer.encode(text, special=False) == [128000, *ids]


@pytest.mark.parametrize("pre", [None, "default"])
def test_an_unknown_vocabulary_with_no_pre_tokenizer_is_refused_with_a_remedy_that_works(tmp_path, pre):
    with pytest.raises(UnsupportedModelError, match="names no pre-tokenizer") as caught:
        small_tokenizer(tmp_path, pre=pre)
    blanks = {"NAME": "qwen2", "OLD.gguf": tmp_path / "vocabulary.gguf", "NEW.gguf": tmp_path / "new.gguf"}
    program, *arguments = str(caught.value).split("`")[1].split()
    command = [Path(sys.executable).with_name(program), *(blanks.get(word, word) for word in arguments)]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert load(tmp_path / "new.gguf").encode("ab") == [256]


@pytest.mark.parametrize(
    ("last", "expected"),
    [(64, {"repetition_penalty": 1.5, "penalty_window": 64}), (-1, {"repetition_penalty": 1.5}), (0, {})],
)
def test_the_files_penalty_has_its_window(tmp_path, last, expected):
    general = {"sampling.penalty_repeat": 1.5, "sampling.penalty_last_n": np.int32(last)}
    assert small_tokenizer(tmp_path, general=general).sampling_defaults == expected


def test_nothing_merges_across_a_byte_that_has_no_token(tmp_path):
    tokens = [piece for piece in BYTES if piece != BYTES[4]] + ["!!"]
    path = write_vocabulary(tmp_path / "v.gguf", model="gpt2", pre="smollm", tokens=tokens, merges=["! !"])
    assert load(path).encode("!\x04! !!") == llama_cpp.tokenize(path, "!\x04! !!")


@pytest.mark.parametrize("scores", ["equal", "absent", "random"])
@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_scores_and_space_prefix(shared, tmp_path, scores, space_prefix):
    source = GGUFFile(shared / "data/vocab/ggml-vocab-llama-spm.gguf").metadata
    tokens = [*source["tokenizer.ggml.tokens"], "<think>", "\n\n", "\n\n\n"]
    values = {"equal": [0.0] * len(tokens), "random": np.random.default_rng(0).random(len(tokens)).tolist()}
    path = write_vocabulary(
        tmp_path / "v.gguf",
        model="llama",
        tokens=tokens,
        scores=values.get(scores),
        token_type=[*source["tokenizer.ggml.token_type"], 4, 4, 4],
        add_space_prefix=space_prefix,
    )
    text = awkward_text(scores, extra=["<think>", "<s>", "internationalisation"])
    assert load(path).encode(text) == llama_cpp.tokenize(path, text)


def test_a_file_without_optional_keys_takes_the_defaults(shared):
    path = shared / "data/stories260K.gguf"
    tokenizer = load(path)
    assert tokenizer.encode("Once upon a tïme") == llama_cpp.tokenize(path, "Once upon a tïme")
    assert (tokenizer.bos, tokenizer.end_tokens, tokenizer.chat_template) == (1, (2,), None)


def test_end_tokens_are_the_declared_ones_and_known_markers(tmp_path):
    control = ["<s>", "<stop>", "<turn>", "<message>", "<|im_start|>"]
    tokenizer = small_tokenizer(tmp_path, control, ["<|im_end|>"], eot_token_id=259, eom_token_id=260)
    assert tokenizer.end_tokens == (258, 259, 260, 262)
    assert tokenizer.decode([97, 262]) == "a"  # a marker that the file labels as text is still not printed


@pytest.mark.parametrize(
    ("text", "kind", "keys", "ends"),
    [
        ("</s>", 1, {}, False),
        ("</s>", 4, {}, False),  # an HTML tag, as in Gemma 3
        ("</s>", 3, {}, True),
        ("</s>", 1, {"eot_token_id": 260}, True),
        ("<|im_end|>", 1, {}, False),
        ("<|im_end|>", 1, {"template": "{{ messages[0].content }}<|im_end|>"}, True),
        ("<PRE>", 1, {}, False),
    ],
)
def test_an_ordinary_piece_ends_an_answer_only_if_the_file_says_so(tmp_path, text, kind, keys, ends):
    types = [1] * 257 + [3, 3, 4, kind]
    tokenizer = small_tokenizer(tmp_path, ["<bos>", "<stop>"], ["<s>", text], token_type=types, **keys)
    assert tokenizer.end_tokens == (258, 260)[: 1 + ends]
    assert tokenizer.decode([260]) == ("" if ends else text)


def test_the_default_end_id_is_not_taken_for_an_ordinary_piece(tmp_path):
    assert small_tokenizer(tmp_path, eos_token_id=None).end_tokens == (258,)


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    tokenizer = small_tokenizer(tmp_path, ["<|startoftext|>", "<|return|>", "<|end|>", "<|call|>"])
    assert tokenizer.end_tokens == (258, 260)


def test_a_template_knows_the_files_other_tokens(tmp_path):
    keys = {"padding_token_id": 259, "unknown_token_id": 260, "add_eos_token": True}
    template = "{{ pad_token }}{{ unk_token }}"
    tokenizer = small_tokenizer(tmp_path, ["<s>", "</s>", "<pad>", "<unk>"], template=template, **keys)
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [259, 260]
    assert (tokenizer.encode("a"), tokenizer.suffix) == ([97], (258,))


def test_a_user_defined_sentencepiece_token_prints_its_space(tmp_path):
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", "hi", "▁zebra"],
        "token_type": [2, 3, 3, 1, 4],
    }
    assert load(write_vocabulary(tmp_path / "v.gguf", **keys)).decode([3, 4]) == "hi zebra"


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"model": None}, "no tokenizer"),
        ({"merges": None}, "merges are missing"),
        ({"tokens": None}, "vocabulary is empty"),
        ({"tokens": "abc"}, "vocabulary is empty"),
        ({"token_type": [1, 1]}, "2 entries for 259 tokens"),
    ],
)
def test_refusals_name_the_cause(tmp_path, keys, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        small_tokenizer(tmp_path, **keys)


def test_all_problems_come_together():
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel", "tokenizer.ggml.tokens": ["a"]}
    assert len(vocabulary_problems(metadata)) == 2


@pytest.mark.parametrize(
    "keys",
    [
        {"tokens": ["a", "a"]},
        {"tokens": [1, 2]},
        {"merges": [1]},
        {"bos_token_id": "first"},
        {"model": "llama", "scores": [float("nan")] * 259},
    ],
)
def test_a_damaged_vocabulary_is_reported(tmp_path, keys):
    with pytest.raises(ModelFileError, match="damaged"):
        small_tokenizer(tmp_path, **keys)


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf"), ("prefix", "suffix")])
def test_the_marks_for_filling_in_are_those_declared_or_else_those_known(tmp_path, keys):
    control = ["<s>", "</s>", "<A>", "<B>", "<fim_prefix>", "<fim_middle>"]
    declared = {f"{key}_token_id": token for key, token in zip(keys, (259, 260), strict=True)}
    assert small_tokenizer(tmp_path, control, **declared).infill_tokens == {
        "pre": 259,
        "suf": 260,
        "mid": 262,
    }
