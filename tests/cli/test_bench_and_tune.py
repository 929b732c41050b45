"""The reports and the gates of `bench` and `tune`. No test here depends on how fast anything is."""

import json
import shutil
import subprocess
import sys

import msgspec
import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import describe_file
from kilnlm_toolchain.benchmark import report
from kilnlm_toolchain.benchmark.measure import Measurement, Peer, Rates
from kilnlm_toolchain.ir.schedule import Shape, encode_schedule, read_schedule
from kilnlm_toolchain.tuning import search
from kilnlm_toolchain.tuning.candidates import INDEX_FILE
from tests.support.tiny_models import write_tiny

TWO_SHAPES = {"vocab": 384, "width": 128, "ffn_width": 192, "heads": 6, "kv_heads": 3, "head_size": 32}
SMALL = ("--prompt", 40, "--tokens", 8, "--depth", 16, "--rounds", 1)


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "kilnlm", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_bench_reports_consistent_figures_a_profile_and_a_plot(tiny_bundle, tmp_path):
    result = run("bench", tiny_bundle, *SMALL, "--profile", "--json", "--plot", tmp_path / "rates.png")
    assert result.returncode == 0, result.stderr
    found = msgspec.json.decode(result.stdout, type=Measurement)
    # Two layers and the output matrix in F32, and the padded keys and values of 29 positions.
    weights, cache = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96) + 300 * 64, 29 * 2 * 2 * 2 * 32
    assert found.decode_gb_per_s * 1e9 / found.tokens_per_s.decode == pytest.approx(4 * (weights + cache))
    # What follows the last attention runs for one token of a prompt.
    products = weights - 64 * (64 + 3 * 96) - 300 * 64 + 2 * 2 * 64 * 36
    assert found.prefill_gflop_per_s * 1e9 / found.tokens_per_s.prefill == pytest.approx(2 * products)
    assert 0 < found.first_token_seconds < found.cold_first_token_seconds
    assert (
        20 << 20 < found.peak_memory_bytes < 150 << 20
    )  # the runtime's own allowance, as this model has no size
    for times in found.profile.values():
        assert sum(time.calls for time in times) == 13
        assert all(time.microseconds > 0 for time in times)
        assert {time.kernel: time.calls for time in times}["project 192x64 F32"] == 2
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")

    compared = msgspec.structs.replace(found, llama_cpp=Peer("AVX2 | FMA", Rates(10, 20), Rates(2.5, 3)))
    assert all(part in report.describe(compared) for part in ("2.50x", "3.00x", "AVX2 | FMA", "attend"))


def test_bench_gives_no_timing_for_a_wrong_bundle(tiny_bundle, tmp_path):
    result = run("bench", tiny_bundle, *SMALL, "--source", write_tiny(tmp_path / "other.gguf", seed=3))
    assert (result.returncode, result.stdout) == (1, "")
    assert "was not timed" in result.stderr


def test_bench_refuses_a_workload_past_the_context(tiny_bundle):
    result = run("bench", tiny_bundle, "--depth", 200)
    assert result.returncode == 2
    assert "needs 456 positions" in result.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A model with two shapes of projection, and an invalid and a valid candidate for each."""
    folder = tmp_path_factory.mktemp("tune")
    kilnlm.export(write_tiny(folder / "model.gguf", depth=1, **TWO_SHAPES), folder / "bundle")
    options = ("--rows", "1", "--rows", "9+", "--try", "tile=33", "--try", "tile=128,prefetch=0")
    result = run("tune", "bundle", *options, "--build", "candidates", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_timing_needs_no_compiler_and_outlives_an_invalid_candidate(built, tmp_path):
    blocked = "import sys; sys.modules['iree.compiler'] = sys.modules['torch'] = None\n"
    blocked += "import kilnlm.cli; kilnlm.cli.main()"
    arguments = [
        "tune",
        built / "bundle",
        "--from",
        built / "candidates",
        "--rounds",
        "1",
        "-o",
        tmp_path / "s.json",
    ]
    result = subprocess.run([sys.executable, "-c", blocked, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    trials = result.stderr.partition("Kept:")[0]
    assert trials.count("tile=33: rejected") == trials.count("tile=128 prefetch=0: shape") == 4
    assert len(read_schedule(tmp_path / "s.json")["cpu"]) == trials.count("x, gains")


@pytest.mark.parametrize(("speeds", "kept"), [((1.05, 1.03), 4), ((1.04, 2.0), 0), ((2.0, 1.02), 0)])
def test_both_gates_must_pass(built, tmp_path, monkeypatch, speeds, kept):
    monkeypatch.setattr(search, "_speeds", lambda *_: speeds)
    schedule, _ = search.search(Bundle(built / "bundle"), built / "candidates", 2, 1, print)
    assert [rule.use for rule in schedule["cpu"]] == [{"tile": 128, "prefetch": 0}] * kept
    if kept:
        (tmp_path / "s.json").write_bytes(encode_schedule(schedule))
        tuned = kilnlm.recompile(
            shutil.copytree(built / "bundle", tmp_path / "b"), schedule=tmp_path / "s.json"
        )
        choices = Bundle(tuned).module("cpu").plan.choices
        assert [choices[str(Shape(m, 384, 128, "F32"))]["tile"] for m in ("1", "2-8", "9+")] == [128, 32, 128]


def test_a_fast_candidate_with_wrong_results_is_rejected(built, tmp_path, monkeypatch):
    wrong = write_tiny(
        tmp_path / "wrong.gguf", depth=1, keys={"attention.layer_norm_rms_epsilon": 1.0}, **TWO_SHAPES
    )
    vmfb = kilnlm.export(wrong, tmp_path / "wrong") / "cpu.vmfb"
    folder = shutil.copytree(built / "candidates", tmp_path / "candidates")
    index = json.loads((folder / INDEX_FILE).read_text())
    for candidate in index["candidates"]:
        if candidate["vmfb"]:
            candidate["file"] = msgspec.to_builtins(
                describe_file(shutil.copy(vmfb, folder / candidate["vmfb"]))
            )
    (folder / INDEX_FILE).write_text(json.dumps(index))
    monkeypatch.setattr(search, "_speeds", lambda *_: (2.0, 2.0))
    lines = []
    schedule, _ = search.search(Bundle(built / "bundle"), folder, 2, 1, lines.append)
    assert schedule["cpu"] == ()
    assert sum("results differ" in line for line in lines) == 4


def test_candidates_for_another_module_are_refused(built, tiny_bundle, tmp_path):
    result = run("tune", tiny_bundle, "--from", built / "candidates", cwd=tmp_path)
    assert "built for another module" in result.stderr
    assert not any(tmp_path.iterdir())
