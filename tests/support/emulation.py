"""Run a bundle's CPU modules in IREE's own runner, through the folder that `kilnlm android` pushes.

`python -m tests.support.emulation` prints how each instruction set is tested on this machine.
"""

import subprocess

import numpy as np

from kilnlm_exporter.cache import cache_folder
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.android.folder import Folder
from kilnlm_toolchain.android.runner import loader_name
from kilnlm_toolchain.backends.cpu.targets import CPU_TIERS
from tests.support.needs import require_program

# For each target, a CPU of qemu's that has its features and no later ones. Any other instruction is a SIGILL.
# qemu has neither AVX-512 nor AVX-VNNI.
CPUS = {
    "android-arm64": "cortex-a53",
    "android-arm64-dotprod": "cortex-a76",
    "android-arm64-i8mm": "max,sve=off",
    "android-x86-64": "Nehalem",
    "arm64": "cortex-a53",
    "arm64-dotprod": "cortex-a76",
    "arm64-i8mm": "max,sve=off",
    "arm64-bf16": "max,sve=off",
    "x86-64-v2": "Nehalem",
    "x86-64-v3": "Haswell",
}
ANDROID_TARGETS = [target for target in CPUS if target.startswith("android")]


class Emulated:
    """A target that is not in CPUS runs on this machine's own."""

    def __init__(self, bundle, target, folder, cpu=None):
        module, self._folder, self._seq = bundle.module(target), folder, bundle.manifest.seq
        cpu = cpu or CPUS.get(target)
        qemu = [require_program(f"qemu-{module.architecture}"), "-cpu", cpu] if cpu else []
        Folder(bundle, [module], cache_folder() / "wheels").write(folder)
        self.command = [*qemu, f"./{loader_name(module.architecture)}", "--library-path", "."]
        self.command += ["./iree-run-module", "--device=local-task", "--task_topology_group_count=2"]
        self.command += [f"--module={module.vmfb}", f"--parameters=model={module.archive}"]
        if table := bundle.manifest.ngrams:
            self.command.append(f"--parameters=model={bundle.path / table.file}")

    def run(self, function, *inputs, outputs=1):
        """The process. An array is passed as a tensor of i32, and anything else as its text."""
        arguments = [f"--function={function}", *(f"--input={_spelled(each)}" for each in inputs)]
        arguments += ["--output=@output.bin", *["--output="] * (outputs - 1)]
        return subprocess.run([*self.command, *arguments], cwd=self._folder, capture_output=True, timeout=100)

    def call(self, function, *inputs, outputs=1, dtype=np.int32):
        process = self.run(function, *inputs, outputs=outputs)
        assert process.returncode == 0, process.stderr
        return np.fromfile(self._folder / "output.bin", dtype)

    def redecode(self, tokens):
        return self.call("redecode", np.pad(tokens, (0, self._seq - len(tokens)))[None])[: len(tokens)]

    def generate(self, prompt, budget):
        return self.call("generate", np.array(prompt), budget).tolist()

    def logits(self, tokens):
        state = self._folder / "state.bin"
        if not state.exists():
            self.call("new_state", 1, dtype=np.int8).tofile(state)
        rows, given = np.array(sequence_rows(tokens)).T, f"{state.stat().st_size}xi8=@{state.name}"
        return self.call("logits", rows, 0, given, outputs=2, dtype=np.float32).reshape(len(tokens), -1)


def way_to_run(tier):
    return "under qemu" if tier.name in CPUS else "on this CPU" if tier.runs_here() else None


def _spelled(value):
    if not isinstance(value, np.ndarray):
        return value
    return f"{'x'.join(map(str, value.shape))}xi32={','.join(map(str, value.flat))}"


if __name__ == "__main__":
    for tier in CPU_TIERS:
        print(f"{tier.name:16}{way_to_run(tier) or 'NOT RUN, only compiled: this CPU and qemu lack it'}")
