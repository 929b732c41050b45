"""Models by name."""

import json
import shutil

import pytest

from kilnlm_exporter import cache
from kilnlm_exporter.bundling import kept
from kilnlm_exporter.convert import hub
from kilnlm_exporter.convert.sources import resolve_model
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.errors import ModelFileError
from kilnlm_runtime.pulled import default_name, pulled, split_name
from tests.support.checkpoints import save_checkpoint
from tests.support.serving import serving

DIGEST = "ab" * 32


@pytest.fixture(autouse=True)
def exports(tiny_bundle, tmp_path, monkeypatch):
    """The target and the tensors' types of each export. The shared tiny bundle stands for its result."""

    def export(gguf, bundle, targets, progress, mmproj):
        done.append((*targets, {tensor.type for tensor in GGUFFile(gguf).tensors.values()}))
        shutil.copytree(tiny_bundle, bundle, dirs_exist_ok=True)

    done = []
    monkeypatch.setattr("kilnlm_exporter.bundling.export.export", export)
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return done


def test_pull_list_serve_and_rm(run, tiny_gguf, tiny_bundle, tmp_path, exports):
    assert "kilnlm pull" in run("serve")[2]
    assert "Pulled tiny: " in run("pull", tiny_gguf)[2]
    assert run("pull", f"me/v1.5:Q8={tiny_bundle}")[0] == 0
    assert [line.split()[0] for line in run("list")[1].splitlines()] == ["NAME", "me/v1.5:Q8", "tiny"]
    assert run("generate", "ME/v1.5:q8", "HELLO")[:2] == run("generate", tiny_bundle, "HELLO")[:2]
    with serving([], tmp_path) as server:
        assert [card.id for card in server.client.models.list()] == ["me/v1.5:Q8", "tiny"]
    assert (run("rm", "tiny", "..")[0], len(pulled())) == (2, 2)
    assert (run("rm", "tiny:latest", "me/v1.5:Q8")[0], [*(tmp_path / "cache/models").iterdir()]) == (0, [])
    Bundle(tiny_bundle).check_hashes()


def test_a_pulled_model_is_exported_once_and_never_evicted(run, tiny_gguf, exports, monkeypatch):
    for command in (["generate", tiny_gguf, "A"], ["pull", tiny_gguf], ["pull", tiny_gguf]):
        assert run(*command)[0] == 0
    assert (len(exports), cache.entries()) == (1, [])
    monkeypatch.setenv("KILNLM_CACHE_LIMIT", "0")
    cache.cached("modules", "0" * 32, lambda: {"data": b"new"})
    run("cache", "--clear")
    Bundle(pulled()["tiny"]).check_hashes()


def test_a_tag_quantises_a_checkpoint_and_one_copy_is_kept(run, tmp_path, exports, monkeypatch):
    folder = save_checkpoint(tmp_path / "0123456789abcdef0123456789abcdef", "llama")
    monkeypatch.setattr(hub, "list_files", lambda address: [file.name for file in folder.iterdir()])
    monkeypatch.setattr(hub, "download_files", lambda address, patterns: folder)
    for _ in range(2):
        assert run("pull", "hf://owner/repo:Q8_0")[0] == 0
    ((_, types),) = exports
    assert (list(pulled()), "Q8_0" in types, cache.entries()) == (["owner/repo:Q8_0"], True, [])
    assert "converts to BF16, F16, Q8_0, Q4_0" in run("pull", "owner/repo:Q4_K_M")[2]


def test_a_name_in_ollamas_store(run, tiny_gguf, tmp_path):
    store = tmp_path / "ollama"
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in [("template", "0" * 64), ("model", DIGEST)]
    ]
    for name, text in {"135m": json.dumps({"layers": layers}), "latest": "{"}.items():
        (manifest := store / "manifests/registry.example/library/smollm2" / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        manifest.write_text(text)
    (store / "blobs").mkdir()
    blob = shutil.copy(tiny_gguf, store / f"blobs/sha256-{DIGEST}")
    assert resolve_model("SmolLM2:135m") == blob
    assert (run("pull", "smollm2:135m")[0], list(pulled())) == (0, ["smollm2:135m"])
    for name, remedy in {
        "smollm2:360m": "owner/repo:Q4_K_M",
        "smollm2": "`ollama pull smollm2` again",
    }.items():
        with pytest.raises(ModelFileError, match=remedy):
            resolve_model(name)


def test_a_gpu_is_chosen_if_there_is_one(tiny_gguf, exports, monkeypatch):
    monkeypatch.setattr(Cuda, "describe", lambda: "GPU")
    kept.pull(str(tiny_gguf), "a")
    kept.pull(str(tiny_gguf), "b", target="cpu")
    assert [target for target, _ in exports] == ["cuda", "cpu"]


def test_no_model_goes_by_a_hash(tiny_bundle, tmp_path):
    for file, name in {
        f"sha256-{DIGEST}": "tiny",
        "Model-Q8_0-00001-of-00002.GGUF": "Model-Q8_0",
        "a=b.gguf": "a=b",
    }.items():
        (tmp_path / file).touch()
        assert default_name(str(tmp_path / file), Bundle(tiny_bundle)) == name
    assert split_name(link := "https://example.com/a/b?show_file_info=c.gguf") == (None, link)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["BUNDLE"], "NAME=MODEL"), (["--memory", "1MB"], "larger --memory"), (["--memory", "lots"], "500MB")],
)
def test_serve_refuses_what_cannot_work(run, tiny_bundle, arguments, words):
    status, _, err = run(
        "serve", tiny_bundle, "--port", 0, *(tiny_bundle if a == "BUNDLE" else a for a in arguments)
    )
    assert (status, words in err) == (2, True)
