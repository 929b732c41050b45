"""A bundle that is damaged, foreign or hostile is refused before IREE sees it."""

import gc
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.bundle import hashes
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import encode_manifest, parse_manifest
from kilnlm_runtime.bundle.scratch import PARTIAL, partial_path
from kilnlm_runtime.engine.engine import Row
from kilnlm_runtime.engine.loading import choose_target, open_engine
from kilnlm_toolchain.backends.cpu import backend as cpu
from tests.support.json_mutations import mutations


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "moved")


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_bytes(encode_manifest(manifest))


def test_a_moved_bundle_generates_the_same(tiny_bundle, bundle):
    first, second = (kilnlm.load(path).generate("kiln", 8, ignore_eos=True) for path in (tiny_bundle, bundle))
    assert first.tokens == second.tokens


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", None, "is not a bundle"),
        ("manifest.json", lambda data: data[:100], "manifest .* is damaged"),
        ("model.irpa", None, "model.irpa is missing"),
        ("model.irpa", lambda data: data[:-1], r"model.irpa has \d+ bytes, not \d+"),
        ("model.irpa", lambda data: data[:-9] + b"123456789", "model.irpa does not match its hash"),
        ("cpu.vmfb", lambda data: data[:-9] + b"123456789", "cpu.vmfb does not match its hash"),
    ],
)
def test_damage_is_named(bundle, name, damage, message):
    data = (bundle / name).read_bytes()
    (bundle / name).unlink()
    if damage:
        (bundle / name).write_bytes(damage(data))
    with pytest.raises(kilnlm.BundleError, match=message):
        kilnlm.load(bundle)


@pytest.mark.parametrize(("old", "new"), [('"context": 256', '"context": 328'), ('"bos": 256', '"bos": 0')])
def test_an_edited_manifest_is_damaged(bundle, old, new):
    manifest = bundle / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    Bundle(bundle)
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(kilnlm.BundleError, match="does not match its checksum"):
        Bundle(bundle)


def test_a_later_format_asks_for_an_upgrade(bundle):
    edit_manifest(bundle, lambda manifest: manifest.update(format_version=4, targets="changed"))
    with pytest.raises(kilnlm.BundleError, match=r"format version 4.*Upgrade kilnlm"):
        kilnlm.load(bundle)


@pytest.mark.parametrize("path", ["../cpu.vmfb", "/etc/passwd", "a/../../b", "..", "cpu.vmfb\n", "a\\b", ""])
def test_no_path_leads_out_of_the_bundle(bundle, path):
    def change(manifest):
        manifest["files"][path] = manifest["files"]["cpu.vmfb"]
        manifest["targets"]["cpu"]["vmfb"] = path

    edit_manifest(bundle, change)
    with pytest.raises(kilnlm.BundleError, match=r"manifest .* is damaged"):
        Bundle(bundle)


def test_a_missing_cpu_feature_is_named(bundle):
    edit_manifest(bundle, lambda manifest: manifest["targets"]["cpu"]["features"].append("avx1024"))
    with pytest.raises(kilnlm.DeviceError, match=r"lacks avx1024.*Export the model again"):
        kilnlm.load(bundle)


def test_the_best_target_that_can_run_is_chosen(bundle):
    def change(manifest):
        best = manifest["targets"]["cpu"]
        manifest["targets"] = {
            "plain": best | {"features": []},
            "best": best,
            "future": best | {"features": [*best["features"], "avx1024"]},
            "other": best | {"architecture": "aarch64" if best["architecture"] == "x86_64" else "x86_64"},
        }

    edit_manifest(bundle, change)
    assert choose_target(Bundle(bundle)) == "best"
    assert choose_target(Bundle(bundle), "plain") == "plain"
    with pytest.raises(kilnlm.DeviceError, match="It needs"):
        choose_target(Bundle(bundle), "other")
    with pytest.raises(kilnlm.UsageError, match="Choose from plain, best"):
        choose_target(Bundle(bundle), "absent")


@settings(max_examples=300)
@given(data=st.data())
def test_any_change_to_a_manifest_parses_or_is_refused(tiny_bundle, data):
    changed = data.draw(mutations(json.loads((tiny_bundle / "manifest.json").read_text())))
    try:
        manifest = parse_manifest(changed, "test")
    except kilnlm.BundleError as error:
        assert "export the model again" in str(error)
    else:
        assert all("/" not in name and not name.startswith(".") for name in manifest.files)
        assert all(module.vmfb in manifest.files for module in manifest.targets.values())


@pytest.mark.parametrize(
    ("rows", "steps", "error"),
    [
        ([Row(300, 0, 0)], 1, kilnlm.PromptError),
        ([Row(1, 1, 0)], 1, kilnlm.UsageError),
        ([Row(1, 0, -1)], 1, kilnlm.UsageError),
        ([Row(1, 0, 0), Row(1, 0, 1)], 1, kilnlm.UsageError),
        ([Row(1, 0, 250)], 7, kilnlm.ContextFullError),
    ],
)
def test_the_engine_lets_no_row_reach_outside_the_cache(tiny_bundle, rows, steps, error):
    with pytest.raises(error):
        open_engine(Bundle(tiny_bundle)).decode(rows, steps)


def test_engines_let_go_of_the_archive_in_any_order_of_collection(bundle):
    for index in range(20):
        engine = open_engine(Bundle(bundle))
        engine.prefill([Row(1, 0, 0)])
        engine.cycle = engine if index % 2 else None
        del engine
    gc.collect()
    assert str(bundle) not in Path("/proc/self/maps").read_text()


def test_freeing_an_engine_straight_after_a_call_does_not_deadlock(tiny_bundle):
    """It takes a worker that is preempted, so several processes contend for the cores."""
    script = (
        "import sys; from kilnlm_runtime.engine.loading import Bundle, open_engine\n"
        "for _ in range(100): open_engine(Bundle(sys.argv[1])).redecode([1, 2])"
    )
    run = partial(subprocess.run, [sys.executable, "-c", script, tiny_bundle], timeout=120)
    with ThreadPoolExecutor(3) as pool:
        assert [result.returncode for result in pool.map(lambda _: run(), range(3))] == [0, 0, 0]


def test_a_large_file_is_hashed_only_when_it_is_new_or_has_changed(bundle, monkeypatch):
    read, describe = [], hashes.describe_file
    monkeypatch.setattr(hashes, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(hashes, "describe_file", lambda path: read.append(path.name) or describe(path))
    for _ in range(2):
        kilnlm.load(bundle)
    assert read.count("model.irpa") == 1
    archive = bundle / "model.irpa"
    before = archive.stat()
    with archive.open("r+b") as file:
        file.seek(-5000, 2)
        file.write(b"flipped")
    os.utime(archive, ns=(before.st_atime_ns, before.st_mtime_ns))
    for use in (kilnlm.load, kilnlm.recompile):
        with pytest.raises(kilnlm.BundleError, match=r"model\.irpa does not match its hash"):
            use(bundle)


def test_loading_clears_away_what_a_killed_export_left(bundle):
    script = (
        "import os, pathlib, sys; from kilnlm_runtime.bundle.scratch import partial_path\n"
        "with partial_path(pathlib.Path(sys.argv[1])) as path: path.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, bundle], check=True)
    (never_locked := bundle / f"{PARTIAL}old").mkdir()
    os.utime(never_locked, (0, 0))
    assert len(list(bundle.glob(".*"))) == 2
    Bundle(bundle)
    assert not any(bundle.glob(".*"))
    with partial_path(bundle) as living:
        os.utime(living.parent, (0, 0))
        Bundle(bundle)
        assert living.parent.exists()


def test_weights_may_lie_in_several_archives(tiny_gguf, tiny_bundle, tmp_path, monkeypatch):
    packed = cpu.parameters
    monkeypatch.setattr(
        cpu, "parameters", lambda *given: [replace(p, archive="far.irpa") for p in packed(*given)]
    )
    split = kilnlm.recompile(kilnlm.export(tiny_gguf, tmp_path / "bundle"))
    assert set(Bundle(split).module("cpu").archives) == {"model.irpa", "far.irpa"}
    assert (split / "far.irpa").stat().st_size > 10 * (split / "model.irpa").stat().st_size
    assert (kilnlm.load(split).logits([1, 2]) == kilnlm.load(tiny_bundle).logits([1, 2])).all()


def test_a_module_with_no_decoder_names_its_steps(bundle):
    steps = lambda manifest: manifest["targets"]["cpu"]["steps"]  # noqa: E731
    edit_manifest(bundle, lambda manifest: steps(manifest).update(encoder=steps(manifest).pop("decoder")))
    with pytest.raises(kilnlm.UsageError, match=r"no decoder\. Its steps are: encoder"):
        kilnlm.load(bundle)
