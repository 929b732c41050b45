import json
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import kilnlm
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify import runs
from kilnlm_exporter.verify.checks import TEXT, verify
from kilnlm_exporter.verify.expectation import Expectation
from kilnlm_exporter.verify.reference import Reference
from kilnlm_exporter.verify.rounding import round_inputs
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import describe_file
from kilnlm_runtime.bundle.manifest import encode_manifest
from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.errors import BundleError, UsageError
from kilnlm_toolchain.backends.interface import Rounding
from kilnlm_toolchain.benchmark import llama_cpp_peer
from kilnlm_toolchain.benchmark.agreement import shortfalls
from kilnlm_toolchain.benchmark.encoding import measure_encoder
from tests.support import llama_cpp
from tests.support.needs import require_program
from tests.support.tiny_models import write_tiny, write_tiny_qwen35


def failures(report):
    return [check.name for check in report.checks if not check.passed]


def rehash(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"] = {name: describe_file(bundle / name) for name in manifest["files"]}
    (bundle / "manifest.json").write_bytes(encode_manifest(manifest))


def plant(bundle, gguf, vector, factor):
    """Scale one of the model's vectors, in the archive."""
    values = GGUFFile(gguf).read(vector, 0, 1).view(np.float32)
    archive = (bundle / "model.irpa").read_bytes()
    assert archive.count(values.tobytes()) == 1
    (bundle / "model.irpa").write_bytes(archive.replace(values.tobytes(), (values * factor).tobytes()))


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def test_the_choices_of_a_run_that_rounds_count_as_near_ties(tiny_gguf):
    """Rounding can lift a token from far below, as at the first position of SmolLM2-1.7B in Q4_K_M."""
    model, rounding = open_model(tiny_gguf), Rounding(lambda type: 0, slack=1.0)
    rounded = Reference(
        model.config, model.source, rounding="f32", round_input=partial(round_inputs, rounding)
    )
    for token in range(40):
        expected = Expectation(model, model.source, "f32", rounding, [token], [0])
        passed, gaps = expected.near_ties(
            shortfalls(expected.logits([0]), rounded.logits([token]).argmax(-1))
        )
        assert passed, gaps


@pytest.mark.large
def test_a_fault_in_the_head_for_drafts_fails_that_check_alone(tmp_path):
    gguf = write_tiny_qwen35(tmp_path / "a.gguf", "f16")
    bundle = kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"])
    assert verify(bundle, long=0).passed
    plant(bundle, gguf, "blk.2.nextn.hnorm.weight", 1.01)
    rehash(bundle)
    assert failures(verify(bundle, long=0)) == ["drafts"]


def test_an_honest_bundle_passes_and_its_source_is_found(tiny_bundle, tiny_gguf):
    report = verify(tiny_bundle)
    assert (failures(report), report.source) == ([], str(tiny_gguf))
    assert [check.name for check in report.checks] == [
        *("files", "token ids", "logits", "greedy", "redecode", "redecode_cached", "generate"),
        *("batch", "batch tokens", "sampling", "long context", "repeatable"),
    ]
    assert report.reference.kl < 1e-8 and report.reference.top1 == 1
    assert report.first_differing_token is None


def test_without_a_source_it_fails_as_nothing_was_compared(bundle):
    report = verify(bundle)
    assert not report.passed and report.reference is None
    assert "nothing was compared" in report.checks[-1].detail


def test_a_changed_file_is_named(bundle, tiny_gguf):
    plant(bundle, tiny_gguf, "blk.1.ffn_norm.weight", 2)
    with pytest.raises(BundleError, match=r"model\.irpa does not match"):
        verify(bundle, tiny_gguf)


@pytest.mark.parametrize(
    ("vector", "factor", "part"),
    [
        ("blk.0.attn_norm.weight", 1.001, "layer 0 (attention)"),
        ("blk.1.ffn_norm.weight", 1.001, "layer 1 (feed-forward)"),
        ("blk.1.attn_norm.weight", np.nan, "layer 1 (attention)"),
        ("output_norm.weight", 1.001, "the output head"),
    ],
)
def test_a_fault_behind_updated_hashes_is_located(bundle, tiny_gguf, vector, factor, part):
    plant(bundle, tiny_gguf, vector, factor)
    rehash(bundle)
    report = verify(bundle, tiny_gguf)
    assert not report.passed
    assert report.first_departure == part


@pytest.mark.parametrize(
    ("type", "norm", "rope_base"),
    [("F16", 1.002, 1002.0), ("BF16", 1.02, 1050.0), ("Q8_0", 1.05, 1100.0), ("Q4_K", 1.05, 1200.0)],
)
def test_small_faults_show_through_each_formats_rounding(tmp_path, type, norm, rope_base):
    shape = {"type": type, "width": 256, "ffn_width": 256}
    gguf = write_tiny(tmp_path / "a.gguf", **shape)
    bundle = kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"])
    report = verify(bundle)
    assert failures(report) == []
    # The limit is near what a correct module has. x86's 16-bit cache has half the error of true f16.
    assert report.errors["a prompt"].share > (0.25 if type in ("F16", "BF16") else 0.5)

    report = verify(bundle, write_tiny(tmp_path / "b.gguf", **shape, keys={"rope.freq_base": rope_base}))
    assert "logits" in failures(report) and report.first_departure == "layer 0 (attention)"
    plant(bundle, gguf, "blk.1.ffn_norm.weight", norm)
    rehash(bundle)
    report = verify(bundle, gguf)
    assert "logits" in failures(report) and report.first_departure == "layer 1 (feed-forward)"


def test_an_answer_that_depends_on_its_batch_fails(tiny_bundle, monkeypatch):
    choose = Engine.choose

    def with_a_last_bit_off(engine, rows, last, *arguments):
        words = choose(engine, rows, last, *arguments)
        words[..., 1] ^= last > 8
        return words

    monkeypatch.setattr(Engine, "choose", with_a_last_bit_off)
    assert failures(verify(tiny_bundle, long=0)) == ["repeatable"]


def warmer(decode):
    def faulty(engine, rows, steps=1, stop=(), records=(), **options):
        records = [record.copy() for record in records]
        for record in records:
            record.view(np.float32)[0] *= 1.03
        return decode(engine, rows, steps, stop, records, **options)

    return faulty


def scaled_where(affected):
    def spoil(logits):
        def faulty(engine, rows, last=None):
            factors = np.array([1.001 if affected(row, rows) else 1 for row in rows[-(last or 0) :]])
            return logits(engine, rows, last) * factors[:, None]

        return faulty

    return spoil


@pytest.mark.parametrize(
    ("owner", "function", "spoil", "check"),
    [
        (Engine, "decode", warmer, "sampling"),
        (Engine, "logits", scaled_where(lambda row, rows: row.slot == 4), "batch"),
        (Engine, "logits", scaled_where(lambda row, rows: row.position > 250), "long context"),
        (Engine, "logits", scaled_where(lambda row, rows: len(rows) == 2), "logits"),
        (runs, "generate", lambda real: lambda *given: real(*given)[:-1], "generate"),
        (runs, "generate", lambda real: lambda *given: [*real(*given)[:-1], 7], "generate"),
        (runs, "redecode_cached", lambda real: lambda *given: np.roll(real(*given), 1), "redecode_cached"),
    ],
    ids=["temperature", "one slot", "late positions", "two rows", "cut short", "last token", "shifted"],
)
def test_a_fault_on_one_path_fails_that_check_alone(tiny_bundle, monkeypatch, owner, function, spoil, check):
    monkeypatch.setattr(owner, function, spoil(getattr(owner, function)))
    assert failures(verify(tiny_bundle)) == [check]


def test_the_perplexity_is_torchs(tiny_bundle):
    model = kilnlm.load(tiny_bundle)
    ids = model.tokenizer.encode(TEXT, special=False)[:96]
    loss = torch.nn.functional.cross_entropy(torch.tensor(model.logits(ids[:-1])), torch.tensor(ids[1:]))
    assert verify(tiny_bundle).perplexity == pytest.approx([float(loss.exp())] * 2, rel=1e-4)


def test_another_source(tiny_bundle, tmp_path):
    report = verify(tiny_bundle, write_tiny(tmp_path / "a.gguf", keys={"rope.freq_base": 50.0}))
    assert {"logits", "greedy", "redecode", "generate", "batch", "long context"} <= set(failures(report))
    assert re.search(r"after '.+' came '.+', not '.+'", report.checks[3].detail)
    assert report.first_differing_token is not None
    assert report.first_departure == "layer 0 (attention)" and "another file" in report.notes[0]
    with pytest.raises(UsageError, match="other shapes"):
        verify(tiny_bundle, write_tiny(tmp_path / "a.gguf", depth=3))


def test_a_source_that_is_not_finite(tmp_path):
    gguf = write_tiny(tmp_path / "a.gguf", tensors={"blk.1.ffn_norm.weight": np.full(64, np.inf)})
    kilnlm.export(gguf, tmp_path / "bundle")
    report = verify(tmp_path / "bundle")
    assert "source" in failures(report) and report.first_departure == "layer 1 (feed-forward)"


def test_a_bundle_with_only_the_redecode_graph(tiny_gguf, tmp_path):
    kilnlm.export(tiny_gguf, tmp_path / "bundle", graphs=["redecode"], seq=24, weights="bf16")
    assert failures(verify(tmp_path / "bundle", tiny_gguf)) == []
    assert "redecode" in failures(verify(tmp_path / "bundle", write_tiny(tmp_path / "a.gguf", seed=1)))


@pytest.mark.parametrize(
    "route", ["program_results", pytest.param("binding_results", marks=pytest.mark.large)]
)
def test_against_llama_cpp(bundle, tiny_gguf, monkeypatch, route):
    require_program(llama_cpp_peer.PROGRAM)
    if route == "binding_results":
        llama_cpp.binding()
    monkeypatch.setattr(llama_cpp_peer, "results", getattr(llama_cpp_peer, route))
    report = verify(bundle, tiny_gguf, "llama.cpp")
    assert failures(report) == [] and report.llama_cpp.kl < 1e-4

    plant(bundle, tiny_gguf, "blk.0.ffn_norm.weight", 1.5)
    tokenizer = json.loads((bundle / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (bundle / "tokenizer.json").write_text(json.dumps(tokenizer))
    rehash(bundle)
    assert {"llama.cpp logits", "llama.cpp token ids"} < set(failures(verify(bundle, tiny_gguf, "llama.cpp")))


@pytest.mark.large
def test_an_encoder_is_verified_and_timed_against_llama_cpp(tiny_encoder):
    llama_cpp.binding()
    folder = tiny_encoder("nomic-bert")
    report = verify(folder / "bundle", against="llama.cpp")
    assert failures(report) == [] and any("llama.cpp" in check.name for check in report.checks)
    found = measure_encoder(Bundle(folder / "bundle"), report.target, 2, 4, 1, folder / "model.gguf")
    assert found.rates["llama.cpp"].tokens_per_s > 0


def test_against_llama_cpp_with_an_odd_vocabulary_and_any_length_of_text(tmp_path, monkeypatch):
    require_program(llama_cpp_peer.PROGRAM)
    monkeypatch.setattr(llama_cpp_peer, "results", llama_cpp_peer.program_results)
    bundle = kilnlm.export(write_tiny(tmp_path / "a.gguf", vocab=259), tmp_path / "bundle", graphs=["kv"])
    for text in ("FIVE.", "SIXES.", "SEVENS."):
        assert failures(verify(bundle, against="llama.cpp", text=text, long=0)) == []


@pytest.mark.parametrize(
    ("text", "tokens", "positions"), [("x", 2, 1), ("Some words. " * 999, 5000, 255)], ids=["short", "long"]
)
def test_any_text_and_length(tiny_bundle, text, tokens, positions):
    report = verify(tiny_bundle, tokens=tokens, text=text)
    assert report.passed and report.checks[2].detail.startswith(f"{positions} positions")


@pytest.mark.parametrize(
    "options", [{"text": " "}, {"tokens": 1}, {"long": -1}, {"against": "vllm"}, {"target": "arm64"}]
)
def test_a_bad_option(tiny_bundle, options):
    with pytest.raises(UsageError):
        verify(tiny_bundle, **options)


def test_the_command_fails_with_the_layer(bundle, tiny_gguf):
    plant(bundle, tiny_gguf, "blk.1.attn_norm.weight", -1)
    rehash(bundle)
    command = [sys.executable, "-m", "kilnlm", "verify", bundle, "--source", tiny_gguf]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "FAILED  logits" in result.stdout and "layer 1 (attention)" in result.stdout
