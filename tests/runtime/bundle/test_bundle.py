"""A bundle that is damaged, foreign or hostile is refused before IREE sees it."""

import gc
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import encode_manifest, parse_manifest
from kilnlm_runtime.engine.engine import Row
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
        ("model.irpa", lambda data: bytes(len(data)), "IREE cannot load"),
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
    edit_manifest(bundle, lambda manifest: manifest.update(format_version=3, targets="changed"))
    with pytest.raises(kilnlm.BundleError, match=r"format version 3.*Upgrade kilnlm"):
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
    assert Bundle(bundle).choose_target() == "best"
    assert Bundle(bundle).choose_target("plain") == "plain"
    with pytest.raises(kilnlm.DeviceError, match="It needs"):
        Bundle(bundle).choose_target("other")
    with pytest.raises(kilnlm.UsageError, match="Choose from plain, best"):
        Bundle(bundle).choose_target("absent")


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
        Bundle(tiny_bundle).engine().decode(rows, steps)


def test_engines_let_go_of_the_archive_in_any_order_of_collection(bundle):
    for index in range(20):
        engine = Bundle(bundle).engine()
        engine.prefill([Row(1, 0, 0)])
        engine.cycle = engine if index % 2 else None
        del engine
    gc.collect()
    assert str(bundle) not in Path("/proc/self/maps").read_text()


def test_freeing_an_engine_straight_after_a_call_does_not_deadlock(tiny_bundle):
    """It takes a worker that is preempted, so several processes contend for the cores."""
    script = (
        "import sys; from kilnlm_runtime.bundle.folder import Bundle\n"
        "for _ in range(300): Bundle(sys.argv[1]).engine().redecode([1, 2])"
    )
    run = partial(subprocess.run, [sys.executable, "-c", script, tiny_bundle], timeout=120)
    with ThreadPoolExecutor(3) as pool:
        assert [result.returncode for result in pool.map(lambda _: run(), range(3))] == [0, 0, 0]
