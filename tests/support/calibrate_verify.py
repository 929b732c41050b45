"""Measure what share of `verify`'s limits correct modules use, and the smallest fault that it catches.

    python -m tests.support.calibrate_verify [--target T] [--kernels stock] [--seeds N] [GGUF ...]

With no GGUF it generates a small model of each type. A fault scales one layer's feed-forward norm in the
bundle, which is the same as judging the bundle by a source that has the inverse fault.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGUFReader

import kilnlm
from kilnlm_exporter.verify.checks import verify
from tests.support.tiny_models import write_tiny

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K")
FAULTS = (0.0001, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)


def smallest_fault_caught(bundle: Path, gguf: Path, vector: str) -> float | None:
    faulty = shutil.copyfile(gguf, bundle.with_name("faulty.gguf"))
    values = next(tensor.data for tensor in GGUFReader(faulty, "r+").tensors if tensor.name == vector)
    right = np.array(values)
    for fault in FAULTS:
        values[:] = right / (1 + fault)
        if not verify(bundle, faulty, long=0).passed:
            return fault
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--kernels", default="custom")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--vector", default="blk.1.ffn_norm.weight")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        groups = {path.name: [path] for path in options.models} or {
            type: [
                write_tiny(folder / f"{type}-{seed}.gguf", width=256, ffn_width=256, type=type, seed=seed)
                for seed in range(options.seeds)
            ]
            for type in TYPES
        }
        print("model | typical error | share of its limit | of the largest error's | smallest fault caught")
        for name, models in groups.items():
            errors = []
            for gguf in models:
                bundle = kilnlm.export(gguf, folder / "bundle", [options.target], kernels=options.kernels)
                report = verify(bundle, gguf)
                assert report.passed, report.checks
                errors += report.errors.values()
            typical = max(each.found.typical for each in errors)
            shares = [
                max(each.found.typical / each.limit.typical for each in errors),
                max(each.found.largest / each.limit.largest for each in errors),
            ]
            fault = smallest_fault_caught(bundle, gguf, options.vector)
            print(
                f"{name} | {typical:.2g} | {shares[0]:.0%} | {shares[1]:.0%} | {fault and f'{fault:.2%}'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
