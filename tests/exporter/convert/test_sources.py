"""Names of models, through the real client and a stand-in for the Hub on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kilnlm_exporter.convert.hub_names import Address, choose_gguf, parse_address
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.errors import ModelFileError, UsageError
from tests.support import llama_cpp, stand_in_hub

# The client reads its settings once, so it runs in a process of its own.
RESOLVE = """
import json, sys
from kilnlm_exporter.convert.sources import resolve_model
from kilnlm_runtime.errors import KilnError
for name in sys.argv[1:]:
    try:
        print(json.dumps(str(resolve_model(name))))
    except KilnError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def resolve(endpoint, home, names, **settings):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-c", RESOLVE, *names]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return dict(zip(names, map(json.loads, process.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def answers(tiny_gguf, tmp_path_factory):
    """What each name gives: with the Hub, then in offline mode, then with the Hub gone."""
    home = tmp_path_factory.mktemp("hub")
    shards = llama_cpp.split(tiny_gguf, home / "m-Q8_0", tensors_per_shard=12)
    files = {f"q8/{shard.name}": shard.read_bytes() for shard in shards}
    files |= {"m.Q4_K_M.gguf": b"main", "mmproj-Q4_K_M.gguf": b"", "config.json": b"{}"}
    checkpoint = {"config.json": b'{"architectures": ["Novel"]}', "model.safetensors": b"", "m.gguf": b""}
    repositories = {f"{owner}/repo": {"main": files} for owner in ("owner", "gated", "busy")}
    repositories["owner/repo"]["refs/pr/1"] = {"m.Q4_K_M.gguf": b"proposed"}
    repositories["owner/checkpoint"] = repositories["stale/checkpoint"] = {"v2": checkpoint}
    repositories["owner/pictures"] = {"main": {"cat.png": b""}}
    modules = b'[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]'
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    embedder = {"config.json": json.dumps(config).encode(), "modules.json": modules, "model.safetensors": b""}
    repositories["owner/embedder"] = {"main": embedder}
    again = ["owner/repo", "owner/repo:q8_0", "gated/repo:Q8_0", "hf://owner/other/m.gguf"]
    with stand_in_hub.serving(repositories) as endpoint:
        link = f"{endpoint}/owner/repo/blob/main/m.Q4_K_M.gguf"
        online = resolve(endpoint, home, [*FILES, *ERRORS, "owner/repo:q8_0", link])
        online["a link"] = online[link]
        offline = resolve(endpoint, home, again, HF_HUB_OFFLINE="1")
    return online, offline, resolve(endpoint, home, again[:3])


FILES = {
    "owner/repo": b"main",
    "owner/repo:Q4_K_M": b"main",
    "hf://models/owner/repo/m.Q4_K_M.gguf": b"main",
    "owner/repo@refs/pr/1": b"proposed",
    "hf://owner/repo@refs%2Fpr%2F1/m.Q4_K_M.gguf": b"proposed",
    "hf://owner/repo/q8/m-Q8_0-00002-of-00002.gguf": b"GGUF",
}
ERRORS = {
    "hf://owner/repo/absent.gguf": "hf://owner/repo/absent.gguf is not a local path, .* not found \\(404\\)",
    "owner/repo:Q2_K": "no Q2_K file.* m.Q4_K_M.gguf, q8/",
    "owner/repo@absent": "revision absent was not found",
    "owner/absent": "repository was not found",
    "gated/repo": "gated. Accept its terms",
    "hf://busy/repo/m.Q4_K_M.gguf": "answered 418",
    "owner/checkpoint@v2": "(?s)UnsupportedModelError: .*Novel",
    "stale/checkpoint@v2": "(?s)UnsupportedModelError: .*Novel",
    "owner/pictures": "has no config.json",
    "owner/embedder": "the module 'Dense'",
}


@pytest.mark.parametrize("name", [*FILES, "a link"])
def test_each_name_brings_its_file(answers, name):
    assert Path(answers[0][name]).read_bytes().startswith(FILES.get(name, b"main"))


def test_one_shard_brings_the_others(answers):
    assert len(GGUFFile(answers[0]["owner/repo:q8_0"]).tensors) == 21


@pytest.mark.parametrize("name", ERRORS)
def test_a_failure_keeps_its_cause(answers, name):
    assert re.search(ERRORS[name], answers[0][name])


def test_without_the_hub_the_cache_serves_and_the_rest_says_why(answers):
    online, offline, unreachable = answers
    for name in ("owner/repo", "owner/repo:q8_0"):
        assert online[name] == offline[name] == unreachable[name]
    assert "offline mode is on" in offline["gated/repo:Q8_0"]
    assert "offline mode is on" in offline["hf://owner/other/m.gguf"]
    assert "cannot be reached" in unreachable["gated/repo:Q8_0"]


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("hf://a/b/", ("a/b",)),
        (" a/b:latest\n", ("a/b",)),
        ("hf.co/a/b:UD-Q4_K_XL", ("a/b", None, "", "UD-Q4_K_XL")),
        ("a/b@v1.0:Q8_0", ("a/b", "v1.0", "", "Q8_0")),
        ("a/b:Q8_0@v1.0", ("a/b", "v1.0", "", "Q8_0")),
        ("a/b:c.gguf", ("a/b", None, "c.gguf")),
        ("a/b/c.gguf", ("a/b", None, "c.gguf")),
        ("https://huggingface.co/a/b/tree/main", ("a/b", "main")),
        ("https://huggingface.co/a/b/tree/main/Q8_0", ("a/b", "main", "Q8_0")),
        ("https://huggingface.co/a/b/resolve/main/d/c%2B.gguf?download=true", ("a/b", "main", "d/c+.gguf")),
        ("https://huggingface.co/a/b/blob/refs%2Fpr%2F2/c.gguf#top", ("a/b", "refs/pr/2", "c.gguf")),
        ("https://huggingface.co/a/b?show_file_info=c.gguf", ("a/b", None, "c.gguf")),
    ],
)
def test_names_that_people_paste(name, address):
    assert parse_address(name) == Address(*address)


@pytest.mark.parametrize(
    "name", ["hf://owner", "hf://owner/a.gguf", "hf://a/b/c.bin", "hf://a/b/../c.gguf", "hf://datasets/a/b"]
)
def test_a_malformed_address(name):
    with pytest.raises(UsageError, match=r"hf://owner/repo/file\.gguf"):
        parse_address(name)


def test_a_link_to_another_site_is_refused():
    with pytest.raises(UsageError, match="Download the file"):
        parse_address("https://example.invalid/a/b/c.gguf")


def test_a_local_path_comes_before_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_address("owner/model") == Address("owner/model")
    (tmp_path / "owner/model").mkdir(parents=True)
    for path in ("owner/model", "owner/model/absent.gguf", "models/absent.gguf", "a/b/c", "/a/b", "./a"):
        assert parse_address(path) is None


NAMES = [
    f"m-{tag}.gguf" for tag in ("BF16", "F16", "IQ4_K", "Q4_0", "Q4_0_4_4", "Q4_K", "Q4_K_M", "UD-Q4_K_M")
]


@pytest.mark.parametrize("tag", ["F16", "Q4_0", "Q4_K", "Q4_K_M", "UD-Q4_K_M"])
def test_a_tag_names_one_type(tag):
    assert choose_gguf(Address("a/b", tag=tag.lower()), NAMES) == f"m-{tag}.gguf"


@pytest.mark.parametrize(
    "files",
    [
        ["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "eagle3-gpt-oss-20b-BF16.gguf"],
        ["gemma-Q8_0.gguf", "gemma-BF16.gguf", "MTP/mtp-gemma-Q8_0.gguf", "mtp-gemma-Q4_K_M.gguf"],
        ["m-Q8_0.gguf", "m-F16.gguf", "dflash-m-Q8_0.gguf", "m-DFlash-Q4_K_M.gguf", "MTP/m-Q8_0.gguf"],
        ["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"],  # whole models, with their heads
        ["Drafting-Q8_0.gguf", "Drafting-F16.gguf"],
    ],
)
def test_a_drafter_is_never_chosen_over_the_model(files):
    assert choose_gguf(Address("a/b"), files) == files[0]
    assert choose_gguf(Address("a/b", tag=files[0].split("-")[-1].removesuffix(".gguf")), files) == files[0]


def test_a_type_that_only_a_drafter_has_is_missing():
    with pytest.raises(ModelFileError, match=r"no Q8_0 file.* from: m-MXFP4\.gguf\.$"):
        choose_gguf(Address("a/b", tag="Q8_0"), ["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf"])


def test_a_choice_that_is_not_clear_lists_the_files():
    assert choose_gguf(Address("a/b"), ["m.gguf", "mmproj.gguf", "imatrix.gguf"]) == "m.gguf"
    with pytest.raises(ModelFileError, match=r"several files .* base-Q8_0.gguf, chat-Q8_0.gguf\.$"):
        choose_gguf(Address("a/b"), ["chat-Q8_0.gguf", "base-Q8_0.gguf", "chat-F16.gguf"])
