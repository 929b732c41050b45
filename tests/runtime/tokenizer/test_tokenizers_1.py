"""transformers holds the tests' `tokenizers` at 0.x, so 1.x runs in a process of its own, from a folder."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf
from tests.support import checkpoint_tokenizers as checkpoints
from tests.support import llama_cpp_source
from tests.support.needs import require
from tests.support.vocabularies import BYTES, awkward_text, load, small_tokenizer, write_vocabulary

TEMPLATE = "{{ messages[0].content }}</s>{{ messages[0].content }}"
TEXT = " hi</s> zebra<s>\x04!!\x04" + awkward_text(0, 500, ["<s>", "<think>", "▁zebra"])
ENCODE = """
import json, sys, tokenizers
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
assert tokenizers.__version__.startswith("1.")
for line in sys.stdin:
    folder, settings, text, is_format_1 = json.loads(line)
    ours = Tokenizer.load(folder, settings)
    ids = [ours.encode(text), ours.encode(text, special=False)]
    ids.append(ours.encode_chat([{"role": "u", "content": text}]))
    app = None if is_format_1 else tokenizers.Tokenizer.from_file(folder + "/tokenizer.json").compile()
    print(json.dumps([ids, app and app.encode("Hello  there, the zebra!").ids]))
"""


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers-1")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, "tokenizers>=1,<2"]
    require(subprocess.run(command, capture_output=True).returncode == 0, "pip to install tokenizers 1.x")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def samples(folder, shared):
    # As in SmolLM2, some bytes have no token.
    tokens = [piece for byte, piece in enumerate(BYTES) if byte not in (4, 0xF5)] + ["!!", "<s>", "</s>"]
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["! !"], "token_type": [1] * 255 + [3, 3]}
    yield "lacks bytes", load(write_vocabulary(folder / "v.gguf", pre="smollm", **keys))
    for name in ("llama-bpe", "qwen35", "tekken", "gpt-4o", "deepseek-llm", "deepseek-coder", "falcon"):
        yield name, small_tokenizer(folder, user_defined=["<think>"], pre=name)
    yield "sentencepiece", load(shared / "data/stories260K.gguf")
    yield "deepseek-coder's own", load(llama_cpp_source.vocabulary("deepseek-coder"))
    added = {"added_tokens_decoder": {"900": {"content": "▁zebra"}, "901": {"content": "<think>"}}}
    for kind in ("prepend", "metaspace", "gemma", "qwen2", "smollm"):
        checkpoints.write_files(folder, tokenizer=checkpoints.definition(kind), tokenizer_config=added)
        yield f"{kind} checkpoint", checkpoints.bundled(folder)
    checkpoints.write_files(
        folder, tokenizer=checkpoints.definition("gemma"), config={"model_type": "gemma4"}
    )
    metadata = GGUFFile(checkpoints.converted(folder)).metadata
    yield (
        "gemma4",
        tokenizer_from_gguf(SimpleNamespace(metadata={k: metadata[k] for k in metadata if ".ggml." in k})),
    )


def as_format_1(files):
    """That release dropped the bytes that have no token after spelling them."""
    definition = json.loads(files["tokenizer.json"])
    steps = definition["pre_tokenizer"]["pretokenizers"]
    steps.append(steps.pop(-2) | {"pattern": {"Regex": r"[\x{F5}\x{104}]"}})
    return files | {"tokenizer.json": json.dumps(definition)}


def test_release_1_gives_the_same_ids_and_loads_every_tokenizer_json(release_1, tmp_path, shared):
    requests, expected = [], {}
    cases = list(samples(tmp_path, shared))
    for name, tokenizer in [*cases, ("format 1", cases[0][1])]:
        tokenizer.chat_template, folder, is_format_1 = TEMPLATE, tmp_path / name, name == "format 1"
        folder.mkdir()
        for file, text in (as_format_1(tokenizer.files()) if is_format_1 else tokenizer.files()).items():
            (folder / file).write_bytes(text.encode())
        requests.append(json.dumps([str(folder), tokenizer.settings(), TEXT, is_format_1]))
        chat = tokenizer.encode_chat([{"role": "u", "content": TEXT}])
        ids = [tokenizer.encode(TEXT), tokenizer.encode(TEXT, special=False), chat]
        expected[name] = [ids, None if is_format_1 else tokenizer.encode("Hello  there, the zebra!")]
    command = [sys.executable, "-c", ENCODE]
    process = subprocess.run(
        command, input="\n".join(requests), env=release_1, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    answers = dict(zip(expected, map(json.loads, process.stdout.splitlines()), strict=True))
    assert [name for name in expected if answers[name] != expected[name]] == []
