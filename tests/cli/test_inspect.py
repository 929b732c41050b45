import json
import subprocess
import sys

import numpy as np

import kilnlm
from kilnlm.cli.inspect import inspect
from kilnlm_runtime.bundle.folder import Bundle
from tests.support.model_cases import CASES
from tests.support.tiny_models import write_tiny


def shown(capsys, path, as_json=False):
    inspect(path, as_json)
    output = capsys.readouterr().out
    return json.loads(output) if as_json else output


def test_a_gguf(tmp_path, capsys):
    path = write_tiny(tmp_path / "a.gguf", "qwen3", type="Q8_0", types={"output": "NVFP4"})
    report = shown(capsys, path, as_json=True)
    assert (report["architecture"], report["exportable"]) == ("qwen3", True)
    assert report["types"]["Q8_0"]["tensors"] == 15
    assert [report["types"][type]["stored_as"]["cpu"] for type in ("Q8_0", "NVFP4")] == ["Q8_0", "F16"]
    assert "cpu: widened to F16" in shown(capsys, path) and "will work" in shown(capsys, path)


def test_the_memory_estimate_is_near_what_an_export_takes(tmp_path, capsys):
    gguf = write_tiny(
        tmp_path / "a.gguf", **CASES["gemma3, partly rotated"], context=2000
    )  # windows, padded heads
    estimate = shown(capsys, gguf, as_json=True)["memory"]["cpu"]
    actual = shown(capsys, kilnlm.export(gguf, tmp_path / "bundle"), as_json=True)["targets"]["cpu"]["memory"]
    assert estimate["cache"] == actual["cache"]
    assert 0.9 * actual["weights"] < estimate["weights"] <= actual["weights"]


def test_an_unsupported_gguf_gets_its_reasons(tmp_path, capsys):
    path = write_tiny(tmp_path / "a.gguf", keys={"logit_scale": 8}, tensors={"made.up": np.ones(3)})
    output = shown(capsys, path)
    assert "is not supported" in output and "logit_scale = 8" in output and "made.up" in output
    assert shown(capsys, path, as_json=True)["exportable"] is False


def test_names_stay_text(tmp_path, capsys):
    name = "\x1b]0;title\x07[red]\x9b\u202e\nExport        will work"
    path = write_tiny(tmp_path / "a.gguf", name, metadata={"general.name": name, "tokenizer.ggml.pre": name})
    for as_json in (False, True):
        inspect(path, as_json)
        output = capsys.readouterr().out
        assert output.replace("\n", "").isprintable() and "[red]" in output
        assert "\nExport        will work" not in output


def test_a_bundle_shows_its_plan(tiny_bundle, capsys):
    plan, output = Bundle(tiny_bundle).manifest.targets["cpu"].plan, shown(capsys, tiny_bundle)
    assert f"dispatches {plan.dispatches_per_step}, tasks {plan.tasks_per_step}" in output
    assert plan.choices and all(shape in output for shape in plan.choices)
    assert "Runs here     yes" in output


def test_the_command_loads_none_of_the_slow_packages(tiny_gguf):
    command = [sys.executable, "-X", "importtime", "-m", "kilnlm", "inspect", tiny_gguf]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "iree", "ml_dtypes"}
