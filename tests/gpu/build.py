"""Export the GPU suite's bundles, which needs no GPU: python -m tests.gpu.build FOLDER [TARGET [CASE...]]"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import kilnlm
from tests.support import deep_step, families
from tests.support.bare_modules import compile_step
from tests.support.gpu_cases import EVERY_CASE
from tests.support.needs import shared_folder

CHECKPOINTS = [*families.JUDGED_BY_BOTH, families.LONG_PHI]


def build(folder, target="cuda", *names):
    folder, names = Path(folder), names or [*EVERY_CASE, *CHECKPOINTS, "deep"]
    # The converter names a model after its folder, and llama.cpp expects special tokens of a "phi3".
    if checkpoints := {name: folder / name / "checkpoint" for name in names if name in CHECKPOINTS}:
        families.save_checkpoints(checkpoints)
    for name in names:
        if name == "deep":
            compile_step(folder, name, deep_step.step(), target)
        else:
            (build_family if name in checkpoints else build_case)(folder / name, target)
        print(f"Built {name}")


def build_family(home, target):
    """The judges run here, as the GPU's machine may have no llama.cpp."""
    checkpoint = home / "checkpoint"
    if home.name == families.LONG_PHI:
        np.savez(home / "transformers.npz", **families.long_phi_expectations(checkpoint))
    else:
        np.save(home / "transformers.npy", families.transformers_both_ways(checkpoint))
        np.save(home / "llama_cpp.npy", families.llama_cpp_logits(home.name, checkpoint))
    kilnlm.export(checkpoint / "theirs.gguf", home / "bundle", [target], seq=16)
    if home.name in families.EVERY_OP:
        kilnlm.export(checkpoint / "theirs.gguf", home / "stock", [target], seq=16, kernels="stock")


def build_case(home, target):
    case, model, schedule = EVERY_CASE[home.name], home / "model.gguf", home / "schedule.json"
    home.mkdir(parents=True, exist_ok=True)
    if case.model:
        case.write(model)
    else:
        shutil.copyfile(shared_folder() / "data" / "stories260K.gguf", model)
    schedule.write_text(json.dumps({"format_version": 1, "cuda": case.rules}))
    targets = [f"cuda-sm_{case.level}" if case.level else target]
    kilnlm.export(model, home / "bundle", targets, schedule=schedule, **case.options)
    if not case.model:
        kilnlm.export(model, home / "stock", targets, kernels="stock")


if __name__ == "__main__":
    build(*sys.argv[1:])
