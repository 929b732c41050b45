"""Run a bundle's Android modules under qemu, through the folder that `kilnlm android` pushes."""

import subprocess

import numpy as np

from kilnlm_exporter.cache import cache_folder
from kilnlm_toolchain.android.folder import Folder
from kilnlm_toolchain.android.runner import loader_name
from tests.support.needs import require_program

# For each target, a CPU that has its features and no later ones. Any other instruction is a SIGILL.
CPUS = {
    "android-arm64": "cortex-a53",
    "android-arm64-dotprod": "cortex-a76",
    "android-arm64-i8mm": "max,sve=off",
    "android-x86-64": "Nehalem",
    "arm64": "cortex-a53",
}


ANDROID_TARGETS = [target for target in CPUS if target.startswith("android")]


class Emulated:
    def __init__(self, bundle, target, folder):
        module, self._folder, self._seq = bundle.module(target), folder, bundle.manifest.seq
        qemu = require_program(f"qemu-{module.architecture}")
        Folder(bundle, [module], cache_folder() / "wheels").write(folder)
        self._command = [qemu, "-cpu", CPUS[target], loader_name(module.architecture), "--library-path", "."]
        self._command += ["./iree-run-module", "--device=local-task", "--task_topology_group_count=2"]
        self._command += [f"--module={module.vmfb}", f"--parameters=model={module.archive}"]

    def run(self, function, *inputs, outputs=1):
        """The process. An array is passed as a tensor of i32, and anything else as its text."""
        arguments = [f"--function={function}", *(f"--input={_spelled(each)}" for each in inputs)]
        arguments += ["--output=@output.bin", *["--output="] * (outputs - 1)]
        return subprocess.run(
            [*self._command, *arguments], cwd=self._folder, capture_output=True, timeout=100
        )

    def call(self, function, *inputs, outputs=1, dtype=np.int32):
        process = self.run(function, *inputs, outputs=outputs)
        assert process.returncode == 0, process.stderr
        return np.fromfile(self._folder / "output.bin", dtype)

    def redecode(self, tokens):
        return self.call("redecode", np.pad(tokens, (0, self._seq - len(tokens)))[None])[: len(tokens)]

    def generate(self, prompt, budget):
        return self.call("generate", np.array(prompt), budget).tolist()


def _spelled(value):
    if not isinstance(value, np.ndarray):
        return value
    return f"{'x'.join(map(str, value.shape))}xi32={','.join(map(str, value.flat))}"
