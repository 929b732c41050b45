"""IREE 3.11.0, the release inside SKaiNET's Android library."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_toolchain.android.generation import needed_memory
from tests.support.cached_redecode import check_edits, edits
from tests.support.checkpoints import save_checkpoint
from tests.support.emulation import CPUS, Emulated
from tests.support.families import QWEN35
from tests.support.needs import install_from_conda_forge, require, require_program
from tests.support.tiny_models import TEXT, write_tiny

TARGET = "android-arm64-i8mm"
SEQ = 24
WINDOW = {"attention.sliding_window": 5, "attention.sliding_window_pattern": 2}
MODELS = {
    "dense": write_tiny,
    "windowed": lambda path: write_tiny(path, "gemma3", keys=WINDOW),
    "recurrent": lambda path: kilnlm.convert(save_checkpoint(path.parent, "qwen3_5_text", **QWEN35), path),
}


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """Runs Python with that release in place of the installed one."""
    folder = tmp_path_factory.mktemp("iree")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"--target={folder}"]
    done = subprocess.run([*command, "iree-base-compiler==3.11.0", "iree-base-runtime==3.11.0"])
    require(done.returncode == 0, "a download of IREE 3.11.0")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": path}
        done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.large
def test_a_bundle_moves_to_3_11_and_back_and_gives_the_same_tokens(old_python, tmp_path):
    gguf = write_tiny(tmp_path / "a.gguf", context=300, type="Q8_0")
    path, tokens = kilnlm.export(gguf, tmp_path / "bundle", [TARGET], seq=SEQ), list(TEXT.encode() * 4)
    exported = Bundle(path).manifest

    def results(folder):
        emulated = Emulated(Bundle(path), TARGET, tmp_path / folder)
        # The second prompt has every token twice, so that `generate` always finds a draft.
        answers = [emulated.generate(prompt, 12) for prompt in (tokens, [*range(128), *range(128)])]
        return emulated.redecode(tokens[:SEQ]).tolist(), answers

    expected = results("new")
    old_python("-m", "kilnlm", "recompile", path)
    assert Bundle(path).manifest.iree_version == "3.11.0"
    assert results("old") == expected
    kilnlm.recompile(path)
    assert Bundle(path).manifest == exported


@pytest.mark.large
def test_results_are_freed(old_python, tiny_gguf, tmp_path):
    old_python("-m", "kilnlm", "export", tiny_gguf, "-o", tmp_path, "--graph", "kv")
    script = """
import sys, kilnlm, psutil
model, memory = kilnlm.load(sys.argv[1], threads=1), psutil.Process().memory_info
for round in range(2):
    for _ in range(60):
        model.logits(range(250))
    model.generate([1], 8, logprobs=2)
    print(memory().rss)
"""
    done = old_python("-c", script, tmp_path)
    first, second = map(int, done.stdout.split())
    assert second - first < 4 << 20 and done.stderr == ""  # a round's logits take 17 MiB


# As an app does it: one context, and many calls. The runner makes only one.
_APP = """
import functools, json, sys
import iree.runtime as rt, numpy as np

@functools.cache
def load(archive, vmfb):
    config, weights = rt.Config("local-task"), rt.ParameterIndex()
    weights.load(archive)
    vm, provider = config.vm_instance, weights.create_provider(scope="model")
    modules = rt.create_io_parameters_module(vm, provider), rt.create_hal_module(vm, config.device)
    code = rt.VmModule.copy_buffer(vm, open(vmfb, "rb").read())
    return rt.load_vm_modules(*modules, code, config=config)[-1]

rt.flags.parse_flags("--task_topology_group_count=1")
for *files, name, tokens in map(json.loads, sys.stdin):
    print(load(*files)[name](np.array([tokens], np.int32)).to_host().tolist(), flush=True)
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """Calls a bundle's function in an aarch64 Python under qemu."""
    folder, qemu = tmp_path_factory.mktemp("aarch64"), require_program("qemu-aarch64")
    install_from_conda_forge(folder / "python", "--platform=linux-aarch64", "python=3.11")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={folder}"]
    install += ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_aarch64"]
    subprocess.run([*install, "iree-base-runtime==3.11.0", "ml_dtypes<0.7"], check=True)
    # Pointer authentication is slow to emulate.
    command = [qemu, "-L", "/usr/aarch64-linux-gnu", "-cpu", f"{CPUS[TARGET]},pauth=off"]
    command += [folder / "python/bin/python3.11", "-c", _APP]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={"PYTHONPATH": str(folder)}, **pipes) as process:

        def call(bundle, name, tokens):
            request = [str(bundle / "model.irpa"), str(bundle / f"{TARGET}.vmfb"), name, tokens]
            print(json.dumps(request), file=process.stdin, flush=True)
            return np.array(json.loads(process.stdout.readline()))

        yield call
        process.kill()


@pytest.mark.large
@pytest.mark.parametrize("model", MODELS)
def test_cached_redecode_equals_redecode_under_qemu(old_python, app, tmp_path, model):
    gguf, bundle = MODELS[model](tmp_path / "a.gguf"), tmp_path / "bundle"
    options = ["--target", TARGET, "--graph", "redecode", "--seq", str(SEQ)]
    old_python("-m", "kilnlm", "export", gguf, "-o", bundle, *options)
    assert len(set(app(bundle, "redecode", list(range(1, SEQ + 1))))) > 4

    @settings(max_examples=15, phases=[Phase.generate])
    @given(st.lists(edits(SEQ), min_size=4, max_size=12))
    def check(changes):
        check_edits(changes, SEQ, partial(app, bundle))

    check()


@pytest.mark.large
@pytest.mark.parametrize("old", [True, False], ids=["3.11", "installed"])
def test_the_runner_holds_the_archive_and_the_cache_once(old_python, tmp_path, old):
    gguf = write_tiny(tmp_path / "a.gguf", depth=4, width=1024, ffn_width=4096, heads=16, kv_heads=16)
    if old:
        old_python(
            "-m", "kilnlm", "export", gguf, "-o", tmp_path / "bundle", "--target", TARGET, "--graph=kv"
        )
    else:
        kilnlm.export(gguf, tmp_path / "bundle", [TARGET], graphs=["kv"])
    bundle = Bundle(tmp_path / "bundle")
    emulated, plan = Emulated(bundle, TARGET, tmp_path / "folder"), bundle.module(TARGET).plan
    archive = bundle.manifest.files["model.irpa"].size
    # In a small process, as a child's peak starts at its parent's size.
    script = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    emulated.command[:0] = [sys.executable, "-S", "-c", script]
    said = emulated.run("generate", np.array([1, 2]), 2).stdout.split()
    peak = int(said[-1]) << 10
    assert 200 << 20 < archive < peak < archive + plan.state.bytes(4) + (150 << 20)
    assert peak < needed_memory(plan, archive, 4, 2) + (40 << 20)  # qemu's own share
