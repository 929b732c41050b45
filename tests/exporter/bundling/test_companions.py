"""What a bundle holds besides its decoder: a table of n-grams, a head from another file, and a tower."""

import json
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle import hashes
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import encode_manifest
from tests.support.checkpoints import save_checkpoint
from tests.support.families import CASES
from tests.support.head_judges import save_assistant
from tests.support.made_up_costs import WAYS, calls_of, set_costs, trust_the_head
from tests.support.needs import exact_cpu
from tests.support.tiny_models import write_tiny_qwen4
from tests.support.towers import prompt_of

pytestmark = pytest.mark.large
TOKENS = list(range(40, 70))
TABLE = "model-ngrams.irpa"


def private_bytes():
    """A file's mapped pages are the system's, which takes them back when it needs to."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def as_if_older(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_bytes(encode_manifest(manifest | {"iree_version": "3.0.0"}))


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    """Its table takes about 100 MB."""
    gguf = write_tiny_qwen4(
        tmp_path_factory.mktemp("qwen4") / "a.gguf", "f16", head=False, table_rows=400_000
    )
    yield kilnlm.export(gguf, gguf.with_name("bundle"), [exact_cpu()], graphs=["kv"], cache_type="f32")
    shutil.rmtree(gguf.parent)


@pytest.fixture(scope="module")
def assisted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assisted")
    model = save_checkpoint(folder / "model", CASES["gemma4"][0], **CASES["gemma4"][1])
    gguf = kilnlm.convert(model, folder / "a.gguf")
    head = kilnlm.convert(save_assistant(folder / "assistant"), folder / "head.gguf")
    options = ["-o", folder / "bundle", "--graph", "kv", "--draft", head]
    subprocess.run([sys.executable, "-m", "kilnlm", "export", gguf, *options], check=True)
    return folder


def test_the_table_is_neither_hashed_nor_copied_nor_counted(qwen4, monkeypatch, tmp_path):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    hashed, describe = [], hashes.describe_file
    monkeypatch.setattr(hashes, "describe_file", lambda path: hashed.append(path.name) or describe(path))
    size, before = (qwen4 / TABLE).stat().st_size, private_bytes()
    with kilnlm.load(qwen4, threads=1) as model:
        logits = model.logits(TOKENS)
        assert private_bytes() - before < size / 2
        assert model.bundle.weight_bytes(exact_cpu()) < size / 20
    assert "model.irpa" in hashed and TABLE not in hashed
    source = open_model(qwen4.with_name("a.gguf"))
    assert np.abs(logits - Reference(source.config, source.source).logits(TOKENS)).max() < 1e-4


def test_recompiling_keeps_the_table_and_does_not_read_it(qwen4, monkeypatch, tmp_path):
    copy = shutil.copytree(qwen4, tmp_path / "bundle")
    as_if_older(copy)
    hashed, describe = [], hashes.describe_file
    monkeypatch.setattr(hashes, "describe_file", lambda path: hashed.append(path.name) or describe(path))
    expected = kilnlm.load(qwen4).logits(TOKENS)
    assert np.array_equal(kilnlm.load(copy).logits(TOKENS), expected)
    assert np.array_equal(kilnlm.load(kilnlm.recompile(copy)).logits(TOKENS), expected)
    assert TABLE not in hashed and Bundle(copy).manifest == Bundle(qwen4).manifest
    with (copy / TABLE).open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(kilnlm.BundleError, match=f"Cannot map .*{TABLE}"):
        kilnlm.load(copy)
    shutil.rmtree(copy)


@pytest.mark.parametrize("way", WAYS)
def test_an_assistant_drafts_and_changes_no_bit(assisted, way, monkeypatch):
    model = kilnlm.load(assisted / "bundle", threads=1)
    set_costs(monkeypatch, way=way)
    trust_the_head(monkeypatch)
    calls, options = calls_of(model, monkeypatch), {"ignore_eos": True, "logprobs": 1}
    plain, drafted = (model.generate(TOKENS, 60, speculate=on, **options) for on in (False, True))
    assert way in calls and drafted.logprobs == plain.logprobs


def test_an_export_over_a_bundle_keeps_its_head_or_says_why_not(assisted, tmp_path):
    folder = shutil.copytree(assisted, tmp_path / "copy")
    gguf, bundle = folder / "a.gguf", folder / "bundle"
    before = Bundle(bundle).manifest
    assert before.draft.name == "head.gguf" and list(before.targets["cpu"].steps) == ["decoder", "draft"]
    assert Bundle(kilnlm.export(gguf, bundle, graphs=["kv"])).manifest == before
    (folder / "head.gguf").unlink()
    with pytest.warns(UserWarning, match=r"had head\.gguf, which was not found.*--draft"):
        assert Bundle(kilnlm.export(gguf, bundle, graphs=["kv"])).manifest.draft is None
    with pytest.raises(kilnlm.UsageError, match="no head that drafts"):
        kilnlm.load(bundle).engine.draft([(1, 0, 0)], 1)


def test_a_tower_is_recompiled_kept_and_left_out(tiny_seeing, tmp_path):
    def logits(bundle):
        model = kilnlm.load(bundle, threads=1)
        return model.logits(*prompt_of(model))

    folder, bundle = tiny_seeing("gemma3"), tmp_path / "bundle"
    gguf, expected = kilnlm.convert(folder, tmp_path / "a.gguf"), logits(folder / "bundle")
    projector = shutil.copy(folder / "mmproj.gguf", tmp_path / "eyes.gguf")
    options = {"targets": [exact_cpu()], "graphs": ["kv"], "cache_type": "f32"}
    as_if_older(kilnlm.export(gguf, bundle, mmproj=projector, **options))
    assert np.array_equal(logits(bundle), expected)
    assert np.array_equal(logits(kilnlm.recompile(bundle)), expected)
    assert np.array_equal(logits(kilnlm.export(gguf, bundle, **options)), expected)
    assert len(list(bundle.glob("*-tower.*"))) == 4
    assert Bundle(kilnlm.export(gguf, bundle, mmproj="none", **options)).manifest.vision is None
    assert not list(bundle.glob("*-tower.*"))


@pytest.mark.parametrize("option", ["draft", "mmproj"])
def test_stock_kernels_take_neither(tiny_gguf, tmp_path, option):
    with pytest.raises(kilnlm.UsageError, match=f"--{option} needs the custom kernels"):
        kilnlm.export(tiny_gguf, tmp_path / "bundle", kernels="stock", **{option: tiny_gguf})
